//! Hints to the processor's caches.

/// Has the processor start to fetch a payload's worth of memory, from `ahead` bytes past the start of `place`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch<T: ?Sized>(place: &T, ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..=genz_wire::MAX_PAYLOAD).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, which any address may be given, and every x86-64 has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(place).cast::<i8>().wrapping_add(ahead + line)) };
    }
}
