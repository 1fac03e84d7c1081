//! A stand-in for this machine and its launcher, which the simulator sets while one of its ranks runs.
//!
//! The driver reaches the simulator only through this trait. So a program or a library that never starts the
//! simulator has none of its code, whatever features it was built with.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use crate::job::launcher::Launcher;
use crate::{Node, Result, Settings};

pub(crate) trait Host {
    fn open_node(&self, settings: &Settings) -> Result<Node>;

    fn launcher(&self, timeout: Duration) -> Box<dyn Launcher>;
}

thread_local! {
    pub(crate) static CURRENT: RefCell<Option<Rc<dyn Host>>> = const { RefCell::new(None) };
}

/// `None` stands for the real machine.
pub(super) fn current() -> Option<Rc<dyn Host>> {
    CURRENT.try_with(|host| host.borrow().clone()).ok()?
}
