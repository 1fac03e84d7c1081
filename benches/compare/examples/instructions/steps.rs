//! The operations, each cut into steps that never wait.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use portcullis::message::{Messenger, Tag, wait_all};
use portcullis::portals::{
    Ack, EntryOptions, MatchEntry, MemoryDescriptor, Operation, PortalOptions, Transfer,
};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, FabricKind, Job, ProgressMode, Rank, Result, Settings};

/// Rounds that are counted, after as many that are not. It is a multiple of the periods of signalling and of reposting receives.
const ROUNDS: usize = 192;
/// They are counted so many times over, and the least stands: a busy machine can deliver late, and cause idle polls.
const REPEATS: usize = 3;
const WINDOW: usize = 64;

/// How long the adapter is given to deliver.
const FLIGHT: Duration = Duration::from_millis(2);

/// The steps that have been counted since the last file.
static STEPS: AtomicUsize = AtomicUsize::new(0);

/// Callgrind counts what runs inside this.
#[inline(never)]
fn counted<T>(step: impl FnOnce() -> T) -> T {
    let value = step();
    // Callgrind would take a tail call for the end.
    black_box(());
    value
}

/// Callgrind writes a file after this.
#[inline(never)]
fn dump(operations: usize, name: &str) {
    println!("{} {operations} {name}", STEPS.swap(0, Relaxed));
}

struct Stage<'a> {
    job: &'a Job,
    turns: &'a Barrier,
    /// The step that is being counted.
    chosen: Option<&'static str>,
}

impl Stage<'_> {
    fn peer(&self) -> Rank {
        Rank(1 - self.job.rank().0)
    }

    #[inline(always)]
    fn step<T>(&self, name: &str, step: impl FnOnce() -> T) -> T {
        if self.chosen == Some(name) {
            STEPS.fetch_add(1, Relaxed);
            counted(step)
        } else {
            step()
        }
    }

    /// Returns once what both ranks have sent has arrived.
    fn meet(&self) {
        self.turns.wait();
        if self.job.node().settings().fabric == Some(FabricKind::Verbs) {
            std::thread::sleep(FLIGHT);
        }
    }

    /// Counts each named step of `round` in turn. A step stands for `operations` operations, on both ranks together.
    fn count(
        &mut self,
        operations: usize,
        names: &[&'static str],
        mut round: impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        self.job.barrier()?;
        for chosen in [None].into_iter().chain(names.iter().flat_map(|&name| [Some(name); REPEATS])) {
            self.chosen = chosen;
            for _ in 0..ROUNDS {
                round(self)?;
                self.turns.wait();
            }
            if let (Some(name), Rank(0)) = (chosen, self.job.rank()) {
                dump(operations * ROUNDS, name);
            }
            self.turns.wait();
        }
        self.job.barrier()
    }

    fn puts(&mut self) -> Result<()> {
        let (interface, buffer) = (self.job.interface()?, Buffer::zeroed(8)?);
        let portal = interface.open_portal(None, None, PortalOptions::empty())?;
        let (arrivals, acks) = (interface.create_counter()?, interface.create_counter()?);
        interface.append(portal, MatchEntry::new(&buffer).matching(1, 0).counting(arrivals))?;
        let put = Transfer::new(interface.bind(MemoryDescriptor::new(&buffer))?, 8, self.peer(), portal);
        let (put, mut seen) = (put.matching(1), 0);
        let mut receive = || {
            seen += 1;
            interface.wait_counter(arrivals, seen, None).map(drop)
        };
        self.count(2, &["put", "put_receive"], |stage| {
            let put = black_box(&put);
            stage.step("put", || interface.put(put))?;
            stage.meet();
            stage.step("put_receive", &mut receive)
        })?;

        let source = interface.bind(MemoryDescriptor::new(&buffer).counting(acks))?;
        let put = Transfer::new(source, 8, self.peer(), portal).matching(1).ack(Ack::Full);
        let (is_origin, mut acked) = (self.peer() == Rank(1), 0);
        self.count(1, &["acked_put_receive"], |stage| {
            if is_origin {
                interface.put(&put)?;
                stage.meet();
                acked += 1;
                return interface.wait_counter(acks, acked, None).map(drop);
            }
            stage.meet();
            stage.step("acked_put_receive", &mut receive)
        })
    }

    /// The call waits for the adapter, so each is counted by itself, and the least is that of one with no idle poll.
    fn fetch_adds(&mut self) -> Result<()> {
        let window = Window::allocate(&self.job.world(), 8)?;
        if self.peer() == Rank(1) {
            let lock = window.lock(Rank(1), LockKind::Shared, Assertions::empty())?;
            for round in 0..ROUNDS {
                self.chosen = (round >= ROUNDS * 3 / 4).then_some("fetch_add");
                let (offset, addend) = black_box((0, 1_u64));
                self.step("fetch_add", || lock.fetch_and_op(Rank(1), offset, Operation::Sum, addend))?;
                if self.chosen.is_some() {
                    dump(1, "fetch_add");
                }
            }
            lock.unlock()?;
        }
        self.turns.wait();
        window.free()
    }

    /// What Open MPI does for each message.
    fn puts_with_events(&mut self) -> Result<()> {
        let (interface, buffer) = (self.job.interface()?, Buffer::zeroed(8)?);
        let events = interface.create_event_queue(64)?;
        let portal = interface.open_portal(None, Some(events), PortalOptions::FLOW_CONTROL)?;
        let source = interface.bind(MemoryDescriptor::new(&buffer).reporting_to(events))?;
        let put = Transfer::new(source, 8, self.peer(), portal).matching(1).ack(Ack::Full);
        let quiet = EntryOptions::USE_ONCE | EntryOptions::NO_LINK_EVENTS | EntryOptions::NO_UNLINK_EVENTS;
        let names = ["event_append", "event_put", "event_put_receive", "event_ack_receive"];
        self.count(2, &names, |stage| {
            let entry = MatchEntry::new(&buffer).matching(1, 0).with(quiet);
            stage.step(names[0], || interface.append(portal, entry))?;
            stage.meet();
            stage.step(names[1], || interface.put(black_box(&put)))?;
            interface.wait_event(events, None)?;
            stage.meet();
            for name in &names[2..] {
                stage.step(name, || interface.wait_event(events, None).map(|event| _ = black_box(&event)))?;
                stage.meet();
            }
            Ok(())
        })
    }

    fn messages(&mut self) -> Result<()> {
        let (messenger, peer) = (Messenger::new(self.job)?, self.peer());
        let names = ["post_receive", "send", "receive"];
        let mut inbox = Some(Buffer::zeroed(8)?);
        self.count(2, &names, |stage| {
            let memory = inbox.take().unwrap_or_default();
            let (messenger, values, tag) = black_box((&messenger, &[7_u8; 8][..], Tag(1)));
            let request = stage.step(names[0], move || messenger.start_receive(memory, peer, tag))?;
            stage.step(
                names[1],
                #[inline(always)]
                move || messenger.send(values, peer, tag),
            )?;
            stage.meet();
            inbox = Some(
                stage
                    .step(
                        names[2],
                        #[inline(always)]
                        || request.wait(),
                    )?
                    .1,
            );
            Ok(())
        })?;

        let names = ["stream_send", "stream_post_receive", "stream_receive"];
        let mut slots = (0..WINDOW).map(|_| Buffer::zeroed(8)).collect::<Result<Vec<_>>>()?;
        let (mut requests, sends) = (Vec::with_capacity(WINDOW), peer == Rank(1));
        self.count(WINDOW, &names, |stage| {
            stage.step(names[usize::from(!sends)], || {
                slots.drain(..).try_for_each(|slot| {
                    match sends {
                        true => messenger.start_send(slot, peer, Tag(2)),
                        false => messenger.start_receive(slot, peer, Tag(2)),
                    }
                    .map(|request| requests.push(request))
                })
            })?;
            if sends {
                stage.job.node().progress();
            }
            stage.meet();
            stage.step(if sends { "" } else { names[2] }, || wait_all(&mut requests, None))?;
            slots.extend(requests.drain(..).filter_map(|request| request.into_memory().ok()));
            stage.job.barrier()
        })
    }

    fn collectives(&mut self) -> Result<()> {
        let (world, is_late) = (self.job.world(), self.peer() == Rank(1));
        self.count(1, &["barrier"], |stage| {
            let early = (!is_late).then(|| world.start_barrier()).transpose()?;
            stage.meet();
            early.map_or_else(|| stage.step("barrier", || world.barrier()), |it| it.wait())
        })?;
        self.count(1, &["allreduce"], |stage| {
            let (sum, datatype) = (Operation::Sum, portcullis::portals::Datatype::F64);
            let early =
                (!is_late).then(|| world.start_allreduce(sum, datatype, Buffer::zeroed(8)?)).transpose()?;
            stage.meet();
            match early {
                Some(early) => early.wait().map(drop),
                None => stage.step("allreduce", || world.allreduce(sum, black_box(&mut [1.0][..]))),
            }
        })
    }

    fn epochs(&mut self) -> Result<()> {
        let (window, peer, none) =
            (Window::allocate(&self.job.world(), 8)?, self.peer(), Assertions::empty());
        let names = ["window_post", "window_start_and_put", "window_complete_and_wait"];
        self.count(2, &names, |stage| {
            let exposure = stage.step(names[0], || window.post(&[peer], none))?;
            stage.meet();
            let access = stage.step(names[1], || {
                window.start(&[peer], none).and_then(|access| access.put(peer, 0, &[1_u64]).map(|()| access))
            })?;
            stage.step(names[2], || access.complete())?;
            stage.meet();
            stage.step(names[2], || exposure.wait())
        })?;
        window.free()
    }
}

pub fn run() -> Result<()> {
    let (mut settings, turns) = (Settings::from_env()?, Barrier::new(2));
    // A helper thread would do the counted work while a rank waits for its turn.
    settings.progress = ProgressMode::Manual;
    Job::in_threads(2, &settings, |job| {
        let mut stage = Stage { job, turns: &turns, chosen: None };
        stage.count(2, &["nothing"], |stage| stage.step("nothing", || Ok(())))?;
        stage.puts()?;
        stage.messages()?;
        stage.fetch_adds()?;
        // On verbs these wait for the adapter within a step.
        if settings.fabric != Some(FabricKind::Verbs) {
            stage.puts_with_events()?;
            stage.collectives()?;
            stage.epochs()?;
        }
        Ok(())
    })
    .map(drop)
}
