//! RWKV-4's recurrence: see [`Wkv4`].

use skein_model::engine::Wkv4;

use super::Cpu;

pub(super) fn run(cpu: &mut Cpu, wkv: &Wkv4<'_, Cpu>) {
    let mut output = cpu.take(wkv.output);
    let decay: Vec<f32> = wkv.w0.iter().map(|w0| w0.exp()).collect();
    let mut tokens = output.chunks_mut(wkv.output.width).enumerate();
    for row in &cpu.rows {
        let slot = &mut cpu.slots[row.slot as usize];
        let [mut aa, mut bb, mut pp] = wkv.state.map(|field| slot.take(field));
        for (token, y) in tokens.by_ref().take(row.len as usize) {
            let [r, k, v] = [wkv.r, wkv.k, wkv.v].map(|buffer| &cpu.buffers[buffer.id][token * buffer.width..]);
            for c in 0..y.len() {
                let exponent = if bb[c] == 0. { -1e30 } else { pp[c] };
                let (old, new, _) = weights(exponent, wkv.bonus[c] + k[c]);
                y[c] = r[c] * (old * aa[c] + new * v[c]) / (old * bb[c] + new);
                let (old, new, larger) = weights(exponent - decay[c], k[c]);
                (aa[c], bb[c], pp[c]) = (old * aa[c] + new * v[c], old * bb[c] + new, larger);
            }
        }
        wkv.state.into_iter().zip([aa, bb, pp]).for_each(|(field, values)| slot.put(field, values));
    }
    cpu.buffers[wkv.output.id] = output;
}

/// The exponentials of two exponents, both divided by the larger's, and that exponent.
fn weights(old: f32, new: f32) -> (f32, f32, f32) {
    let smaller = (-(old - new).abs()).exp();
    if old > new { (1., smaller, old) } else { (smaller, 1., new) }
}
