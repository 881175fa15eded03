//! Hints that make memory faster: prefetches, stores that pass the caches by, and huge pages.

use genz_wire::MAX_PAYLOAD;

/// Has the processor start to fetch a payload's worth of memory, from `ahead` bytes past the start of `place`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch<T: ?Sized>(place: &T, ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..=MAX_PAYLOAD).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, which any address may be given, and every x86-64 has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(place).cast::<i8>().wrapping_add(ahead + line)) };
    }
}

/// Copies each payload to its place without reading that into the caches, where it would only push out what is needed.
#[inline]
pub fn copy_around<'a>(places: &mut [[u8; MAX_PAYLOAD]], payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>) {
    #[cfg(target_arch = "x86_64")]
    if places.as_ptr().addr().is_multiple_of(16) {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        // SAFETY: each load and store covers one 16-byte chunk of its array, and those of `places` are aligned. The fence
        // comes before anything else can touch them.
        return unsafe {
            for (place, payload) in places.iter_mut().zip(payloads) {
                for (to, from) in place.as_chunks_mut::<16>().0.iter_mut().zip(payload.as_chunks::<16>().0) {
                    _mm_stream_si128(to.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast()));
                }
            }
            _mm_sfence();
        };
    }
    places.iter_mut().zip(payloads).for_each(|(place, payload)| *place = *payload);
}

/// Zeros, in huge pages where Linux has any. Faulting in small ones takes a third of a long simulation.
pub fn zeros(len: usize) -> Vec<u8> {
    const HUGE_PAGE: usize = 2 << 20;
    let mut bytes = vec![0; len];
    let skipped = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    if let Some(pages) = bytes.get_mut(skipped..).filter(|pages| pages.len() >= HUGE_PAGE) {
        // SAFETY: the range is within the vector, and this advice changes no byte of it. It may be refused.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_around_the_caches_is_a_copy_at_any_alignment() {
        let payloads = [std::array::from_fn(|at| at as u8), [7; MAX_PAYLOAD]];
        for offset in 0..16 {
            let mut memory = [0; 3 * MAX_PAYLOAD];
            let places = &mut memory[offset..].as_chunks_mut().0[..2];
            copy_around(places, payloads.iter());
            assert_eq!(places, payloads);
        }
    }
}
