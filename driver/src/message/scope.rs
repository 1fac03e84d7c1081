//! Requests that borrow their memory.
//!
//! A request can be forgotten, so its drop cannot be what ends a borrow. As with [`std::thread::scope`], a closure is:
//! the service lists each *loan* until its operation is collected, and the scope ends those that are left.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::dropping::Dropped;
use super::memory::{Held, Lent, Tenure};
use super::service::{Key, Messages};
use super::{Messenger, Request, Tag};
use crate::inspect::Topic;
use crate::node::Worker;
use crate::{Buffer, Rank, Result};

/// Starts sends and receives on slices that outlive it. See [`Messenger::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    messenger: &'env Messenger,
    /// It must not shrink, or a shorter borrow would pass.
    lifetime: PhantomData<&'scope mut &'scope ()>,
}

/// The memory of an operation that a scope has started.
pub(super) struct Loan {
    /// The scope's address.
    scope: usize,
    is_send: bool,
    view: Buffer,
}

impl Loan {
    fn dropped(self, messenger: &Messenger, tenure: Tenure) -> Dropped {
        Dropped { context: messenger.context(), is_send: self.is_send, view: self.view, tenure, keeper: None }
    }
}

impl Messenger {
    /// Runs `body`, whose requests may borrow slices, and returns once nothing uses those any more.
    ///
    /// ```
    /// use portcullis::message::{Messenger, Tag, wait_all_of};
    ///
    /// let job = portcullis::Job::join()?;
    /// let (messenger, neighbour) = (Messenger::new(&job)?, job.rank());
    /// let mut row = [0.0, 1.0, 2.0, 3.0];
    /// let (halo, inside) = row.split_at_mut(1);
    /// messenger.scope(|scope| {
    ///     let mut receive = scope.start_receive(halo, neighbour, Tag(0))?;
    ///     let mut send = scope.start_send(&inside[2..], neighbour, Tag(0))?;
    ///     wait_all_of(&mut [&mut receive, &mut send], None)
    /// })?;
    /// assert_eq!(row, [3.0, 1.0, 2.0, 3.0]);
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// A slice must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # use portcullis::{Rank, message::{Messenger, Tag}};
    /// # fn misuse(messenger: &Messenger) -> portcullis::Result<()> {
    /// messenger.scope(|scope| {
    ///     let mut short_lived = [0_u8; 8];
    ///     scope.start_receive(&mut short_lived, Rank(0), Tag(0)).map(std::mem::forget)
    /// })
    /// # }
    /// ```
    ///
    /// At the end, receives that have not been reported are cancelled, as dropped ones are, and sends are waited
    /// for. If `body` has failed or panicked, or that wait stalls, sends that have not been matched are cancelled.
    ///
    /// # Errors
    ///
    /// That of `body`, or else of the first send that failed at the end.
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.node().runner().check_owner()?;
        let scope = Scope { messenger: self, lifetime: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let end = || self.end_loans(scope.id(), matches!(outcome, Ok(Ok(_))));
        // To unwind from here would free slices that are still lent.
        let ended = catch_unwind(AssertUnwindSafe(end)).unwrap_or_else(|_| std::process::abort());
        outcome
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .and_then(|value| ended.map(|()| value))
    }

    fn end_loans(&self, scope: usize, has_succeeded: bool) -> Result<()> {
        self.node().runner().check_owner()?;
        let mut loans: Vec<(Key, Loan)> =
            self.serve(|messages, _| messages.loans.extract_if(|_, loan| loan.scope == scope).collect());
        loans.sort_unstable_by_key(|(key, _)| *key);
        // Receives go first, so that none takes a message while a send is waited for.
        for (key, loan) in loans.extract_if(.., |(_, loan)| !loan.is_send) {
            self.detach(key, loan.dropped(self, Tenure::Scoped));
        }
        let (mut sends, mut outcome) = (VecDeque::from(loans), Ok(()));
        while let Some(&(key, _)) = sends.front().filter(|_| has_succeeded) {
            let mut ended = Ok(());
            if let Err(cause) = self.await_outcome((key, false), None, |it| ended = it.map(drop)) {
                outcome = outcome.and(Err(cause));
                break;
            }
            outcome = outcome.and(ended);
            sends.pop_front();
        }
        self.take_back(sends.into());
        outcome
    }

    /// Cancels the sends of a scope that has failed, and waits for those that are past that.
    fn take_back(&self, sends: Vec<(Key, Loan)>) {
        if sends.is_empty() {
            return;
        }
        self.serve(|messages, portals| messages.cancel_sends(portals, sends.iter().map(|&(key, _)| key)));
        for (key, loan) in sends {
            let collect = |worker: &mut Worker| worker.service::<Messages>().collect(key, false);
            if self.node().runner().wait_on(|| Topic::Message(key), None, collect).is_err() {
                self.detach(key, loan.dropped(self, Tenure::Borrowed));
            }
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// As [`Messenger::start_send`], from a slice.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn start_send<T: IntoBytes + Immutable>(
        &'scope self,
        values: &'scope [T],
        target: Rank,
        tag: Tag,
    ) -> Result<Request<'scope, &'scope [T]>> {
        Ok(self.list(self.messenger.start_sending(values, target, tag)?, true))
    }

    /// As [`Messenger::start_receive`], into a slice.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn start_receive<T: FromBytes + IntoBytes>(
        &'scope self,
        values: &'scope mut [T],
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Request<'scope, Lent<'scope, T>>> {
        Ok(self.list(self.messenger.start_receiving(Lent::new(values), source.into(), tag.into())?, false))
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn list<M: Held>(&self, mut request: Request<'scope, M>, is_send: bool) -> Request<'scope, M> {
        if let Some((key, view)) = request.pending_view() {
            let loan = Loan { scope: self.id(), is_send, view };
            self.messenger.serve(|messages: &mut Messages, _| messages.loans.insert(key, loan));
        }
        request
    }
}
