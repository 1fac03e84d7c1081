//! Making and closing a messenger, and the translation between its ranks and the job's.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::service::{Messages, Summary};
use super::wire::ReceivePattern;
use super::{Options, Statistics, Status, Tag, wire};
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::Limits;
use crate::portals::state::Portals;
use crate::{Error, Group, Job, Node, Rank, Result};

/// A context for tagged messages among a group of ranks, like an MPI communicator.
///
/// Messages match only within their context, and those from one sender to one receiver never
/// overtake one another. Clones are the same context, and any thread may use one.
///
/// Dropping the last clone closes the context here. Messages that it has not received are discarded, which
/// [`Node::close`] reports. Its own sends go on until the node closes. Dropping a rank's last messenger waits
/// for them, for at most [`Settings::timeout`](crate::Settings::timeout).
#[derive(Clone)]
pub struct Messenger(Arc<Inner>);

struct Inner {
    node: Node,
    rank: Rank,
    /// The number by which peers address the context here.
    context: u32,
    /// Each member's rank in the job, and its own number for the context.
    members: Box<[(u32, u32)]>,
    /// The members' ranks here by their ranks in the job, where those differ.
    places: FxHashMap<u32, u32>,
}

/// What members tell each other.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    context: usize,
    options: [usize; 5],
}

impl Messenger {
    /// A new context for the whole job, with the default options. Every rank must call it.
    ///
    /// # Errors
    ///
    /// As for [`Self::with_options`].
    pub fn new(job: &Job) -> Result<Self> {
        Self::with_options(job, Options::new(job.node().settings()))
    }

    /// A new context for the whole job. Every rank must call it, with the same options.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if an option is out of range, or differs
    /// from another rank's or an earlier messenger's; [`PeerFailed`](crate::ErrorKind::PeerFailed).
    pub fn with_options(job: &Job, options: Options) -> Result<Self> {
        job.node().runner().check_owner()?;
        let world = job.world();
        let checked = options.check();
        let options = if checked.is_ok() { options.for_ranks(job.size()) } else { options };
        let installed = checked.and_then(|()| {
            let mut worker = job.node().runner().lock();
            if !worker.has_service::<Messages>() {
                worker.start_service(Limits::default(), |portals| Messages::new(portals, options))?;
            }
            match worker.serve(|messages: &mut Messages, _| messages.options) {
                earlier if earlier == options => Ok(()),
                earlier => {
                    Err(error!(InvalidArgument, "a job's messengers share their options: {earlier:?}"))
                }
            }
        });
        Self::open(&world, installed.map(|()| options))
    }

    /// A new context for `group`, whose ranks it uses. Every member must call it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the group is another job's;
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed).
    pub fn for_group(&self, group: &Group) -> Result<Self> {
        self.node().runner().check_owner()?;
        if group.node().id() != self.node().id() {
            return Err(error!(InvalidArgument, "the group belongs to another job than the messenger"));
        }
        Self::open(group, Ok(self.options()))
    }

    /// A rank that has failed already still takes part, so that the others fail with it.
    fn open(group: &Group, options: Result<Options>) -> Result<Self> {
        let node = group.node().clone();
        let opened = options.and_then(|options| {
            let open = |messages: &mut Messages, _: &mut Portals<'_>| {
                messages.open_context(group.members().into(), group.rank())
            };
            Ok((node.runner().lock().serve(open)?, options.table()))
        });
        let ours = opened
            .clone()
            .map(|(context, table)| Greeting { context: context as usize, options: table.map(|it| it.1) });
        let greetings = group.agree("its messenger", ours);
        let (context, table) = opened?;
        let mut inner =
            Inner { node, rank: group.rank(), context, members: Box::new([]), places: <_>::default() };

        let read = |(&Rank(rank), theirs): (&Rank, &Greeting)| match table
            .iter()
            .zip(theirs.options)
            .find(|&(ours, theirs)| ours.1 != theirs)
        {
            Some(((name, ours, ..), theirs)) => Err(error!(
                InvalidArgument,
                "the message option `{name}` is {ours} here and {theirs} on rank {rank}, but must be the same"
            )),
            None if theirs.context < wire::MOST_CONTEXTS as usize => Ok((rank, theirs.context as u32)),
            None => Err(error!(PeerFailed, "rank {rank} named a context that cannot exist")),
        };
        inner.members = group.members().iter().zip(&greetings?).map(read).collect::<Result<_>>()?;
        let places = group.members().iter().zip(0..).map(|(rank, place)| (rank.0, place));
        inner.places = places.filter(|(rank, place)| rank != place).collect();
        Ok(Self(Arc::new(inner)))
    }

    /// This process's rank in the context.
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// How many ranks the context has.
    pub fn size(&self) -> u32 {
        self.0.members.len() as u32
    }

    /// The options in force.
    pub fn options(&self) -> Options {
        self.serve(|messages, _| messages.options)
    }

    /// What this rank's slow paths have done so far, in all its contexts.
    #[doc(hidden)]
    pub fn statistics(&self) -> Statistics {
        self.serve(|messages, _| messages.statistics)
    }

    /// Lines for a person on this rank's waiting operations and unreceived messages, in all its
    /// contexts. They name ranks by their place in the job, and their wording may change.
    #[doc(hidden)]
    pub fn explain(&self) -> Vec<String> {
        self.serve(|messages, portals| messages.summary(portals))
    }

    #[inline(always)]
    pub(super) fn node(&self) -> &Node {
        &self.0.node
    }

    #[inline(always)]
    pub(super) fn shares_a_job_with(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || std::ptr::eq(self.node().runner(), other.node().runner())
    }

    #[inline(always)]
    pub(super) fn serve<T>(&self, call: impl FnOnce(&mut Messages, &mut Portals<'_>) -> T) -> T {
        self.node().runner().lock().serve(call)
    }

    #[inline(always)]
    pub(super) fn try_serve<T>(&self, call: impl FnOnce(&mut Messages, &mut Portals<'_>) -> T) -> Result<T> {
        Ok(self.node().runner().enter()?.serve(call))
    }

    /// The job's rank for `target`, and the match bits of a message to it.
    #[inline(always)]
    pub(super) fn address(&self, target: Rank, tag: Tag) -> Result<(u32, u64)> {
        let (rank, context) = self.member(target)?;
        Ok((rank, wire::bits(context, check_tag(tag)?)))
    }

    #[inline(always)]
    pub(super) fn pattern(&self, source: Option<Rank>, tag: Option<Tag>) -> Result<ReceivePattern> {
        let source = source.map(|source| self.member(source)).transpose()?.map(|(rank, _)| rank);
        Ok(ReceivePattern { context: self.0.context, source, tag: tag.map(check_tag).transpose()? })
    }

    #[inline(always)]
    pub(super) fn status(&self, Summary { source, tag, length, .. }: Summary) -> Status {
        let source = if self.0.places.is_empty() { source } else { self.place_of(source) };
        Status { source: Rank(source), tag: Tag(tag), length }
    }

    #[cold]
    fn place_of(&self, rank: u32) -> u32 {
        self.0.places.get(&rank).copied().unwrap_or(rank)
    }

    /// The inverse of [`Self::status`].
    pub(super) fn summary(&self, Status { source, tag, length }: Status, sequence: u64) -> Summary {
        let source = self.member(source).map_or(source.0, |(rank, _)| rank);
        Summary { source, tag: tag.0, length, sequence }
    }

    pub(super) fn context(&self) -> u32 {
        self.0.context
    }

    #[inline(always)]
    fn member(&self, rank: Rank) -> Result<(u32, u32)> {
        #[cold]
        fn unknown(rank: Rank, size: u32) -> Error {
            error!(InvalidArgument, "rank {rank} is not in the context, whose ranks are 0 to {}", size - 1)
        }
        self.0.members.get(rank.0 as usize).copied().ok_or_else(|| unknown(rank, self.size()))
    }
}

#[inline]
fn check_tag(tag: Tag) -> Result<u32> {
    #[cold]
    fn too_high(tag: Tag) -> Error {
        error!(InvalidArgument, "tag {tag} is beyond the highest, {}", Tag::MAX)
    }
    if tag <= Tag::MAX { Ok(tag.0) } else { Err(too_high(tag)) }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let runner = self.node.runner();
        if runner.is_inherited() || std::thread::panicking() {
            return;
        }
        runner.lock().serve(|messages: &mut Messages, portals| messages.close_context(portals, self.context));
        let is_over = |messages: &mut Messages, _: &mut Portals<'_>| {
            (!messages.contexts.is_empty() || messages.is_drained()).then_some(())
        };
        // The program may exit next. But its peers may also receive only after its next barrier.
        let topic = || Topic::Other("its sends and receives to end, before its last messenger closes");
        let _ = runner.wait_on(topic, Some(self.node.settings().timeout), |worker| worker.serve(is_over));
    }
}

impl fmt::Debug for Messenger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Messenger(rank {} of {}, context {})", self.rank(), self.size(), self.0.context)
    }
}
