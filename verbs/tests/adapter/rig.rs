//! Two connected ends with registered memory, on either kind of adapter.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapRaw};
use portcullis_verbs::sim::{Network, Node, Pose, Rule};
use portcullis_verbs::*;

pub const MEMORY: usize = 256 << 10;
pub const DEPTH: u32 = 16;
pub const TIMEOUT: Duration = Duration::from_millis(500);

pub struct Rig {
    network: Option<Network>,
}

impl Rig {
    pub fn hardware() -> Self {
        Self { network: None }
    }

    pub fn simulated(seed: u64) -> Self {
        Self { network: Some(Network::new(seed)) }
    }

    pub fn with_each_seed(test: impl Fn(&Self)) {
        (0..16).for_each(|seed| test(&Self::simulated(seed)));
    }

    /// On how many of 200 seeds something is seen.
    pub fn seeds_where(seen: impl Fn(&Self) -> bool) -> usize {
        (0..200).filter(|&seed| seen(&Self::simulated(seed))).count()
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().expect("a simulated rig")
    }

    /// Lets a simulated second pass.
    pub fn settle(&self) {
        self.network().run_until(self.network().now() + Duration::from_secs(1));
    }

    /// The simulator, unlike a device, also says which rule was broken.
    #[track_caller]
    pub fn expect_broken(&self, rule: Rule) {
        if let Some(network) = &self.network {
            assert_eq!(network.take_violation().map(|violation| violation.rule), Some(rule));
        }
    }

    /// A device ignores `host` and `pose`.
    pub fn host(&self, host: u8, pose: Pose) -> Host {
        let (adapter, node) = match &self.network {
            Some(network) => {
                let adapter = network.attach(Ipv4Addr::new(192, 0, 2, host), pose);
                let node = adapter.node().clone();
                (AnyAdapter::from(adapter), Some(node))
            }
            None => {
                (Hardware::open(Hardware::names().first().expect("a verbs device")).unwrap().into(), None)
            }
        };
        let device = Device::new(adapter);
        let (domain, channel) = (Domain::new(&device).unwrap(), Channel::new(&device).unwrap());
        let completions = CompletionQueue::new(&device, 1, Some(&channel)).unwrap();
        let memory = MmapRaw::from(MmapMut::map_anon(MEMORY).unwrap());
        // SAFETY: the mapping outlives the region, and is reached only through pointers.
        let region = unsafe {
            Region::new(
                &domain,
                &Registration::new(memory.as_ptr(), MEMORY, Access::all() - Access::RELAXED_ORDERING),
            )
        };
        Host {
            region: region.unwrap(),
            memory,
            completions,
            channel,
            domain,
            node,
            network: self.network.clone(),
        }
    }

    pub fn pair(&self) -> (End, End) {
        self.pair_of(Pose::default(), Pose::default())
    }

    pub fn pair_of(&self, first: Pose, second: Pose) -> (End, End) {
        let (mut a, mut b) = (self.host(1, first).end(), self.host(2, second).end());
        join(&mut a.queue_pair, &mut b.queue_pair);
        (a, b)
    }
}

pub fn join(a: &mut QueuePair<AnyAdapter>, b: &mut QueuePair<AnyAdapter>) {
    a.connect(b.endpoint(), TIMEOUT).unwrap();
    b.connect(a.endpoint(), TIMEOUT).unwrap();
}

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8 + 1).collect()
}

pub fn post(queue_pair: &mut QueuePair<AnyAdapter>, chain: &[SendRequest]) -> Result<()> {
    // SAFETY: requests name a host's memory, which outlives its queue pairs.
    unsafe { queue_pair.post(&mut chain.to_vec()) }
}

pub struct Host {
    pub region: Region<AnyAdapter>,
    pub memory: MmapRaw,
    pub completions: CompletionQueue<AnyAdapter>,
    pub channel: Channel<AnyAdapter>,
    pub domain: Domain<AnyAdapter>,
    node: Option<Node>,
    network: Option<Network>,
}

impl Host {
    pub fn node(&self) -> &Node {
        self.node.as_ref().expect("a simulated rig")
    }

    pub fn queue_pair(
        &mut self,
        shared_receives: Option<&SharedReceiveQueue<AnyAdapter>>,
    ) -> QueuePair<AnyAdapter> {
        let port = self.domain.device().description().choose_port(None).unwrap();
        let options = QueuePairOptions {
            port,
            gid: None,
            partition_index: 0,
            send_depth: DEPTH,
            receive_depth: DEPTH,
            shared_receives,
            sequence: 0x1234_5678,
            traffic_class: 0,
            service_level: 0,
        };
        QueuePair::new(&self.domain, &mut self.completions, &options).unwrap()
    }

    pub fn end(mut self) -> End {
        End { queue_pair: self.queue_pair(None), host: self }
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    pub fn local(&self, offset: usize, length: usize) -> LocalSlice {
        self.region.slice(self.at(offset), length as u32)
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        self.region.remote(self.at(offset))
    }

    /// Registers a part of the memory a second time.
    pub fn register(&self, length: usize, access: Access) -> Result<Region<AnyAdapter>> {
        // SAFETY: tests drop the region before the host.
        unsafe { Region::new(&self.domain, &Registration::new(self.at(0), length, access)) }
    }

    pub fn fill(&self, offset: usize, bytes: &[u8]) -> LocalSlice {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: in bounds, as just checked.
        unsafe { self.at(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        self.local(offset, bytes.len())
    }

    pub fn bytes(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= MEMORY);
        // SAFETY: in bounds, as just checked.
        unsafe { std::slice::from_raw_parts(self.at(offset), length) }.to_vec()
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.bytes(offset, 8).try_into().unwrap())
    }

    /// Lets the adapter work until `ready` has something.
    #[track_caller]
    pub fn until<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "nothing came");
            match &self.network {
                Some(network) => {
                    assert!(network.step(), "nothing is in flight: {:?}", network.take_violation())
                }
                None => std::thread::yield_now(),
            }
        }
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let mut one = [Completion::default()];
        (self.completions.poll(&mut one).unwrap() == 1).then_some(one[0])
    }

    #[track_caller]
    pub fn next(&mut self) -> Completion {
        self.until(Self::poll)
    }
}

pub struct End {
    pub queue_pair: QueuePair<AnyAdapter>,
    pub host: Host,
}

impl std::ops::Deref for End {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl End {
    pub fn post(&mut self, chain: &[SendRequest]) -> Result<()> {
        post(&mut self.queue_pair, chain)
    }

    pub fn receive(&mut self, id: u32, offset: usize, length: usize) -> Result<()> {
        let request = ReceiveRequest { local: self.local(offset, length), id };
        // SAFETY: the host's memory outlives the queue pair.
        unsafe { self.queue_pair.post_receive(&[request]) }
    }

    /// The next completion, which frees its slots.
    #[track_caller]
    pub fn next(&mut self) -> Completion {
        let completion = self.host.next();
        if completion.receive_id().is_none() {
            self.queue_pair.retire(&completion);
        }
        completion
    }

    /// Posts one request, and waits for its end.
    #[track_caller]
    pub fn run(&mut self, operation: Operation, local: LocalSlice) -> Status {
        self.post(&[SendRequest::new(operation, local).signalled()]).unwrap();
        self.next().status()
    }
}
