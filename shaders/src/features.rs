//! What an adapter offers that the shaders can use.

use std::fmt;

use wgpu::CooperativeScalarType;

use crate::Options;
use crate::tuning::MATRIX_TILE_BYTES;

/// Each path adds to those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    /// No optional feature, and groups no larger than WebGPU promises. Activations are f32.
    Portable,
    /// Activations and tiles are f16.
    F16,
    /// Sums across threads go through registers.
    Subgroups,
    /// Tiles are multiplied on the matrix units.
    Matrices,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Features {
    /// Whether the adapter computes on the CPU, as Mesa's lavapipe does.
    pub(crate) is_software: bool,
    pub(crate) f16: bool,
    /// How many neighbouring threads are sure to share a subgroup, or 1.
    pub(crate) subgroup: usize,
    pub(crate) matrices: Option<Matrices>,
    pub(crate) max_threads: usize,
    /// The memory that a group may have.
    pub(crate) group_bytes: usize,
    pub(crate) binding_limit: usize,
}

/// Square cooperative matrices, with f16 operands and f32 sums.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Matrices {
    pub(crate) size: usize,
    /// The threads of the largest subgroup.
    pub(crate) team: usize,
}

impl Features {
    pub(crate) fn of(adapter: &wgpu::Adapter, limits: &wgpu::Limits, options: Options) -> Self {
        let has = |path, feature| options.path.is_none_or(|last| path <= last) && adapter.features().contains(feature);
        let info = adapter.get_info();
        let is_software = info.device_type == wgpu::DeviceType::Cpu;
        let f16 = has(Path::F16, wgpu::Features::SHADER_F16);
        let has_subgroups = has(Path::Subgroups, wgpu::Features::SUBGROUP);
        let (team, group_bytes) = (info.subgroup_max_size as usize, limits.max_compute_workgroup_storage_size as usize);

        // Only SPIR-V loads a matrix from an array of vectors, and in software matrices are the slower way.
        let has_matrices = has(Path::Matrices, wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
            && (f16 && has_subgroups && info.backend == wgpu::Backend::Vulkan)
            && (!is_software || options.path.is_some());
        // Each thread of a team holds 8 or 4 values of a matrix, and a group has up to 8 teams.
        let fits = |size: usize| {
            [8 * team, 4 * team].contains(&(size * size))
                && MATRIX_TILE_BYTES * size / 16 <= group_bytes
                && 8 * team <= limits.max_compute_workgroup_size_x as usize
        };
        let size = (adapter.cooperative_matrix_properties().into_iter())
            .filter(|kind| (kind.ab_type, kind.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32))
            .filter(|kind| kind.m_size == kind.n_size && kind.n_size == kind.k_size)
            .map(|kind| kind.m_size as usize)
            .find(|&size| has_matrices && fits(size));

        // A sum over a group keeps up to 32 bytes for each thread.
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize;
        let binding_limit = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) as usize;
        Self {
            is_software,
            f16,
            subgroup: if has_subgroups { info.subgroup_min_size.clamp(1, 32) as usize } else { 1 },
            matrices: size.map(|size| Matrices { size, team }),
            max_threads: 1 << threads.min(group_bytes / 40).max(1).ilog2(),
            group_bytes,
            binding_limit: binding_limit.min(options.binding_limit.unwrap_or(usize::MAX)) / 16 * 16,
        }
    }

    /// The size of a group that has work for `wanted` threads.
    pub(crate) fn threads(&self, wanted: usize, most: usize) -> usize {
        wanted.next_power_of_two().max(32).min(most).min(self.max_threads)
    }

    /// What every shader is told of them.
    pub(crate) fn constants(&self) -> [(&'static str, usize); 3] {
        [("F16", self.f16.into()), ("SUBGROUP", self.subgroup), ("SUBGROUP_BITS", self.subgroup.ilog2() as usize)]
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = Path> {
        let usable = [true, self.f16, self.subgroup > 1, self.matrices.is_some()];
        let paths = [Path::Portable, Path::F16, Path::Subgroups, Path::Matrices];
        paths.into_iter().zip(usable).filter_map(|(path, is_usable)| is_usable.then_some(path))
    }

    pub(crate) fn required(&self) -> wgpu::Features {
        let feature = |path| match path {
            Path::Portable => wgpu::Features::empty(),
            Path::F16 => wgpu::Features::SHADER_F16,
            Path::Subgroups => wgpu::Features::SUBGROUP,
            Path::Matrices => wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
        };
        self.paths().fold(wgpu::Features::empty(), |all, path| all | feature(path))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable shaders",
            Self::F16 => "f16",
            Self::Subgroups => "subgroups",
            Self::Matrices => "cooperative matrices",
        })
    }
}
