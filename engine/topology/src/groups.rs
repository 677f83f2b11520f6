//! Devices that are joined into groups, two at a time.

use itertools::Itertools;

/// For each device, the first device of its group.
#[derive(Clone)]
pub(super) struct Groups(Vec<usize>);

impl Groups {
    pub fn of_one_each(devices: usize) -> Self {
        Self((0..devices).collect())
    }

    pub fn firsts(&self) -> &[usize] {
        &self.0
    }

    pub fn merge(&mut self, a: usize, b: usize) {
        let (kept, gone) = (self.0[a].min(self.0[b]), self.0[a].max(self.0[b]));
        if kept != gone {
            self.0.iter_mut().filter(|group| **group == gone).for_each(|group| *group = kept);
        }
    }

    pub fn members(&self) -> Vec<Vec<usize>> {
        let firsts = self.0.iter().unique();
        firsts.map(|first| self.0.iter().positions(|group| group == first).collect()).collect()
    }
}
