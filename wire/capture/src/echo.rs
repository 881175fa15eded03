//! Tells a frame that is seen again further on its way from one that was sent again.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::link::CapturePoint;

/// A frame that is sent twice passes each place twice. So a sighting is an echo if some other place is already ahead
/// in its count of those bytes.
#[derive(Default)]
pub(crate) struct EchoFilter {
    recent: HashMap<u64, Vec<(CapturePoint, u32)>>,
    older: HashMap<u64, Vec<(CapturePoint, u32)>>,
}

impl EchoFilter {
    pub(crate) fn is_echo(&mut self, sighting: CapturePoint, bytes: &[u8]) -> bool {
        const FRAMES_KEPT: usize = 1 << 12;
        const PLACES_KEPT: usize = 32;
        if self.recent.len() == FRAMES_KEPT {
            self.older = std::mem::take(&mut self.recent);
        }
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes);
        let counts = self.recent.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default());
        let furthest = counts.iter().map(|count| count.1).max().unwrap_or(0);
        let Some((_, count)) = counts.iter_mut().find(|count| count.0 == sighting) else {
            if counts.len() < PLACES_KEPT {
                counts.push((sighting, 1));
            }
            return furthest > 0;
        };
        *count = count.saturating_add(1);
        *count <= furthest
    }
}
