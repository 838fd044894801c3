//! How much of a card's memory is free. WGPU does not say, so this asks Vulkan.

/// The free and the total bytes of the largest heap on the card.
#[cfg(not(target_vendor = "apple"))]
#[allow(unsafe_code)]
pub(crate) fn of(adapter: &wgpu::Adapter) -> Option<(u64, u64)> {
    use ash::vk;

    // SAFETY: the adapter is only asked, and its handles are not kept.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance();
    let has_budget = adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    if !has_budget || instance.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the instance has this call, and the device has the extension that fills `budget`.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties);
    }
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let on_card = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = on_card.max_by_key(|(_, heap)| heap.size)?;
    Some((budget.heap_budget[index].saturating_sub(budget.heap_usage[index]).min(heap.size), heap.size))
}

#[cfg(target_vendor = "apple")]
pub(crate) fn of(_: &wgpu::Adapter) -> Option<(u64, u64)> {
    None
}
