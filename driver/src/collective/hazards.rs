//! Which earlier steps a step must follow, because of the memory that they share.

use std::collections::BTreeMap;

use super::schedule::{AREAS, Area, Span};

/// The latest step to write some bytes, and those that have read them since.
#[derive(Clone, Default)]
struct Users {
    writer: Option<u32>,
    readers: Vec<u32>,
}

/// For each area, the users of the bytes from each offset to the next.
#[derive(Default)]
pub(super) struct Hazards([BTreeMap<usize, Users>; AREAS]);

impl Hazards {
    fn users(&mut self, span: Span) -> impl Iterator<Item = &mut Users> {
        let area = &mut self.0[span.area as usize];
        let is_tracked = span.length > 0 && span.area != Area::Input;
        for edge in [span.offset, span.end()].into_iter().filter(|_| is_tracked) {
            if !area.contains_key(&edge) {
                let before = area.range(..edge).next_back().map(|(_, users)| users.clone());
                area.insert(edge, before.unwrap_or_default());
            }
        }
        area.range_mut(span.offset..span.end()).map(|(_, users)| users)
    }

    /// `step` reads `span`, so it `follows` the writers.
    pub fn read(&mut self, step: u32, span: Span, follows: &mut Vec<u32>) {
        for users in self.users(span) {
            follows.extend(users.writer);
            users.readers.push(step);
        }
    }

    /// `step` writes `span`, so it `follows` the writers and the readers, which may include itself.
    pub fn write(&mut self, step: u32, span: Span, follows: &mut Vec<u32>) {
        debug_assert!(span.length == 0 || span.area != Area::Input);
        for users in self.users(span) {
            follows.extend(users.writer.replace(step));
            follows.append(&mut users.readers);
        }
    }
}
