//! Puts a job together from the layers that must be listening before any peer knows its address.

use crate::collective::Collectives;
use crate::job::launcher::Launcher;
use crate::{Job, Node, Rank, Result};

impl Job {
    pub(crate) fn assemble(node: Node, launcher: Box<dyn Launcher>) -> Result<Self> {
        Collectives::install(&mut node.runner().lock(), Rank(launcher.rank()))?;
        let job = Self::wire_up(node, launcher, Collectives::leave)?;
        job.node().runner().lock().serve(|collectives: &mut Collectives, portals| {
            collectives.open(portals, job.shared_processes())
        })?;
        Ok(job)
    }
}
