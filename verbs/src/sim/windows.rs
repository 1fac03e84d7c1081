//! Memory windows of type 2.

use std::io;
use std::ops::Range;

use super::Rule;
use super::memory::{Claim, Key};
use super::state::{Id, State, refusal};
use crate::{Access, Operation, SendRequest};

/// Tells a window's key from a region's. Below it are the window's id and a byte that its user chooses.
const WINDOW_KEY: u32 = 1 << 31;

pub(super) struct Window {
    domain: Id,
    binding: Option<Binding>,
}

struct Binding {
    queue_pair: Id,
    key: u32,
    region: Id,
    range: Range<u64>,
}

fn window_of(key: u32) -> Option<Id> {
    (key & WINDOW_KEY != 0).then_some((key & !WINDOW_KEY) >> 8)
}

impl State {
    pub fn create_window(&mut self, device: usize, domain: Id) -> io::Result<(Id, u32)> {
        let id = self.new_id();
        if !self.devices[device].pose.has_windows || id >= WINDOW_KEY >> 8 {
            return Err(refusal(libc::EOPNOTSUPP));
        }
        self.windows.insert(id, Window { domain, binding: None });
        Ok((id, WINDOW_KEY | id << 8))
    }

    pub fn destroy_window(&mut self, id: Id) {
        self.unbind(id);
        self.windows.remove(&id);
    }

    fn unbind(&mut self, id: Id) -> Option<()> {
        let Binding { queue_pair, region, .. } = self.windows.get_mut(&id)?.binding.take()?;
        self.regions.get_mut(&region)?.users -= 1;
        self.queue_pairs.get_mut(&queue_pair)?.windows -= 1;
        Some(())
    }

    /// Carries out a request that concerns no peer, and says whether it was sound. `None` means that it is another.
    pub fn serve_locally(&mut self, queue_pair: Id, request: SendRequest) -> Option<bool> {
        let done = match request.operation {
            Operation::Bind { window, key, region, length } => {
                let range = request.local.address..request.local.address + length;
                self.bind(window.0 as Id, Binding { queue_pair, key, region: region.0 as Id, range })
            }
            Operation::Invalidate(key) => {
                self.binding(queue_pair, key).and(window_of(key)).and_then(|id| self.unbind(id))
            }
            _ => return None,
        };
        if done.is_none() {
            let device = self.pair(queue_pair).device;
            self.violate(device, Rule::WindowMisused, format!("{:?} cannot be done", request.operation));
        }
        Some(done.is_some())
    }

    fn bind(&mut self, id: Id, binding: Binding) -> Option<()> {
        let (pair, region) =
            (self.queue_pairs.get_mut(&binding.queue_pair)?, self.regions.get_mut(&binding.region)?);
        let window =
            self.windows.get_mut(&id).filter(|it| it.binding.is_none() && it.domain == pair.domain)?;
        region.allows(Access::BIND, &binding.range).then_some(())?;
        (region.users, pair.windows, window.binding) = (region.users + 1, pair.windows + 1, Some(binding));
        Some(())
    }

    fn binding(&self, queue_pair: Id, key: u32) -> Option<&Binding> {
        self.windows
            .get(&window_of(key)?)?
            .binding
            .as_ref()
            .filter(|it| (it.queue_pair, it.key) == (queue_pair, key))
    }

    /// The claim on a region that a claim on a window amounts to. Any other is left as it is.
    pub fn through_window(&self, queue_pair: Id, claim: Claim) -> Claim {
        let Key::Remote(key) = claim.key else { return claim };
        let end = claim.address.saturating_add(claim.length.into());
        match self.binding(queue_pair, key) {
            Some(Binding { region, range, .. })
                if claim.access == Access::REMOTE_READ
                    && range.start <= claim.address
                    && end <= range.end =>
            {
                Claim { key: Key::Local(region << 1), access: Access::BIND, ..claim }
            }
            _ => claim,
        }
    }
}
