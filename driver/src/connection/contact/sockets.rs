//! The side channel on real sockets.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrLike,
    SockaddrStorage, sockopt,
};
use rustc_hash::{FxBuildHasher, FxHashMap};
use zerocopy::{FromZeros, IntoBytes};

use super::address::{FLAGS, claim, is_elsewhere, listen, local_address, network_address, stream};
use super::{Caller, ConnectionManager, Credentials, Identity, Line, LineEvent, Medium, Record};
use crate::forking::Socket;
use crate::{Error, ProcessId, Result, Settings, clock};

const LOCAL_LISTENER: Line = 0;
/// The lines from here to [`FIRST_LINE`] stand for TCP listeners.
const NETWORK_LISTENER: Line = 1;
const FIRST_LINE: Line = 64;

/// However short the time-out, a silent line gets three probes: one lost packet must end no job.
const LEAST_TIMEOUT: Duration = Duration::from_secs(4);

/// How many records a caller sends before it has proved the secret, or been hung up on.
const UNPROVEN_RECORDS: u8 = 2;

const UNKNOWN_ALIAS: &str = "its nid stands for an IPv6 address that is not known here; list the job's hosts in \
                             /etc/hosts or in PORTCULLIS_IPV6_HOSTS";

struct Connection {
    socket: Socket,
    credentials: Option<Credentials>,
    dialling: bool,
    record: Box<Record>,
    received: usize,
    /// Records that are yet to come before any may bring descriptors.
    unproven: u8,
    files: Vec<OwnedFd>,
    /// What a write has found wrong with it. The kernel says that only once.
    failure: Option<Errno>,
}

pub(crate) struct Sockets {
    id: ProcessId,
    epoll: Epoll,
    /// Bound even where it does not listen, for that is what reserves the id on this host.
    local: Socket,
    /// That at the id's address, and then those at the rails'.
    network: Vec<Socket>,
    listens_on_rails: bool,
    connections: FxHashMap<Line, Connection>,
    ready: VecDeque<Line>,
    next_line: Line,
    /// Given up for a moment to turn a caller away when descriptors have run out.
    spare: Option<OwnedFd>,
    timeout: Duration,
    /// The names of IPv6 hosts that have yet to be resolved.
    hosts: Vec<String>,
}

impl Sockets {
    pub fn bind(host: IpAddr, settings: &Settings, local: bool, network: bool) -> Result<Self> {
        let mut claimed = claim(host, settings.port, network);
        for _ in 0..100 {
            if settings.port.is_none()
                && claimed.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse)
            {
                claimed = claim(host, None, network);
            }
        }
        let place = format!("listen on {}", SocketAddr::new(host, settings.port.unwrap_or(0)));
        let (id, local_socket, network) = claimed.map_err(Error::system(&place))?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::system(&place))?;
        for (line, listener) in
            [(LOCAL_LISTENER, local.then_some(&local_socket)), (NETWORK_LISTENER, network.as_ref())]
        {
            let Some(listener) = listener else { continue };
            socket::listen(listener, Backlog::MAXALLOWABLE)
                .and_then(|()| epoll.add(listener, EpollEvent::new(EpollFlags::EPOLLIN, line)))
                .map_err(Error::system(&place))?;
        }
        Ok(Self {
            id,
            spare: epoll.0.try_clone().ok(),
            epoll,
            local: local_socket,
            network: network.into_iter().collect(),
            listens_on_rails: false,
            connections: FxHashMap::default(),
            ready: VecDeque::new(),
            next_line: FIRST_LINE,
            timeout: settings.timeout.max(LEAST_TIMEOUT),
            hosts: settings.hosts.clone(),
        })
    }

    /// Listens at these addresses too, so that peers can call again if the id's own is cut off.
    pub fn listen_on_rails(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.listens_on_rails = addresses.into_iter().all(|address| {
            let listening = listen(network_address(address, self.id.port)).and_then(|listener| {
                let line = NETWORK_LISTENER + self.network.len() as Line;
                self.epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, line))?;
                self.network.push(listener);
                Ok(())
            });
            listening
                .inspect_err(|cause| tracing::info!("peers cannot call again at {address}: {cause}"))
                .is_ok()
        });
    }

    /// Readable while [`ConnectionManager::next`] has something.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    fn connect(&mut self, socket: Socket, address: &dyn SockaddrLike, medium: Medium) -> io::Result<Line> {
        match socket::connect(socket.as_raw_fd(), address) {
            Ok(()) | Err(Errno::EINPROGRESS) => self.adopt(socket, medium, true),
            Err(cause) => Err(cause.into()),
        }
    }

    fn adopt(&mut self, socket: Socket, medium: Medium, dialling: bool) -> io::Result<Line> {
        let credentials = match medium {
            Medium::Local => Some(socket::getsockopt(&socket, sockopt::PeerCredentials)?),
            Medium::Network => {
                // The peer's kernel answers the probes, so a process that is only stopped stays alive.
                let seconds = self.timeout.as_secs() as u32;
                socket::setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
                socket::setsockopt(&socket, sockopt::KeepAlive, &true)?;
                socket::setsockopt(&socket, sockopt::TcpKeepIdle, &(seconds / 4))?;
                socket::setsockopt(&socket, sockopt::TcpKeepInterval, &seconds.div_ceil(16))?;
                socket::setsockopt(&socket, sockopt::TcpUserTimeout, &(self.timeout.as_millis() as u32))?;
                None
            }
        };
        let credentials = credentials.map(|peer| Credentials { process: peer.pid(), user: peer.uid() });
        let line = self.next_line;
        self.next_line += 1;
        self.epoll.add(
            &socket,
            EpollEvent::new(if dialling { EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN }, line),
        )?;
        let (record, unproven) =
            (Box::new(Record::new_zeroed()), if dialling { 0 } else { UNPROVEN_RECORDS });
        self.connections.insert(
            line,
            Connection {
                socket,
                credentials,
                dialling,
                record,
                received: 0,
                unproven,
                files: Vec::new(),
                failure: None,
            },
        );
        Ok(line)
    }

    fn accept(&mut self, listener: Line) -> Option<LineEvent> {
        let (listener, medium) = match listener.checked_sub(NETWORK_LISTENER) {
            Some(index) => (self.network[index as usize].as_raw_fd(), Medium::Network),
            None => (self.local.as_raw_fd(), Medium::Local),
        };
        // SAFETY: the descriptor is new, and ours alone.
        let own = |socket| unsafe { OwnedFd::from_raw_fd(socket) };
        let accept = || Socket::open(|| socket::accept4(listener, FLAGS).map(own));
        match accept() {
            Ok(socket) => Some(LineEvent::Incoming(self.adopt(socket, medium, false).ok()?, medium)),
            Err(Errno::EMFILE | Errno::ENFILE) => {
                tracing::warn!(
                    "turned a caller away: out of file descriptors; raise the limit with `ulimit -n`"
                );
                self.spare = None;
                drop(accept());
                self.spare = self.epoll.0.try_clone().ok();
                None
            }
            Err(_) => None,
        }
    }

    fn serve(&mut self, line: Line) -> io::Result<Option<LineEvent>> {
        let Some(connection) = self.connections.get_mut(&line) else { return Ok(None) };
        if std::mem::take(&mut connection.dialling) {
            if let code @ 1.. = socket::getsockopt(&connection.socket, sockopt::SocketError)? {
                return Err(io::Error::from_raw_os_error(code));
            }
            self.epoll.modify(&connection.socket, &mut EpollEvent::new(EpollFlags::EPOLLIN, line))?;
            return Ok(Some(LineEvent::Answered(line)));
        }
        match connection.receive() {
            Ok(0) => return Ok(Some(LineEvent::Closed(line, connection.failure.map(io::Error::from)))),
            Ok(count) => connection.received += count,
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        Ok((connection.received == size_of::<Record>()).then(|| {
            (connection.received, connection.unproven) = (0, connection.unproven.saturating_sub(1));
            LineEvent::Heard(line, connection.record.clone(), std::mem::take(&mut connection.files))
        }))
    }
}

impl Connection {
    /// Reads on in the current record, and takes the two descriptors at most that come with it.
    /// The kernel discards a stranger's.
    fn receive(&mut self) -> nix::Result<usize> {
        let mut space = nix::cmsg_space!([RawFd; 253]);
        let mut rest = [IoSliceMut::new(&mut self.record.as_mut_bytes()[self.received..])];
        let message = socket::recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut rest,
            (self.unproven == 0).then_some(&mut space),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )?;
        for control in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(files) = control {
                // SAFETY: the kernel has just made these descriptors for us.
                self.files.extend(files.into_iter().map(|file| unsafe { OwnedFd::from_raw_fd(file) }));
            }
        }
        self.files.truncate(2);
        Ok(message.bytes)
    }
}

impl ConnectionManager for Sockets {
    fn id(&self) -> ProcessId {
        self.id
    }

    fn identity(&self) -> Identity {
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        Identity { host, process: std::process::id(), user: nix::unistd::geteuid().as_raw() }
    }

    fn now(&self) -> Duration {
        clock::now()
    }

    fn random(&mut self) -> [u8; 16] {
        let mut bytes = [0; _];
        getrandom::fill(&mut bytes).expect("the kernel always has random bytes");
        bytes
    }

    fn dial(&mut self, to: ProcessId, medium: Medium) -> io::Result<Line> {
        if medium == Medium::Network {
            let host = to.locate(&mut self.hosts).ok_or_else(|| io::Error::other(UNKNOWN_ALIAS))?;
            return self.dial_at(to, host);
        }
        // Anyone on this host can take an abstract name, so none may answer for a node elsewhere.
        if !self.network.is_empty()
            && to.host != self.id.host
            && to.locate(&mut self.hosts).is_none_or(is_elsewhere)
        {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        self.connect(stream(AddressFamily::Unix)?, &local_address(to)?, medium)
    }

    fn dial_at(&mut self, to: ProcessId, host: IpAddr) -> io::Result<Line> {
        let socket = stream(if host.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 })?;
        self.connect(socket, &SockaddrStorage::from(network_address(host, to.port)), Medium::Network)
    }

    fn listens_on_rails(&self) -> bool {
        self.listens_on_rails
    }

    fn prolong(&mut self, line: Line, silence: Duration) {
        if let Some(Connection { socket, .. }) = self.connections.get(&line) {
            let _ = socket::setsockopt(
                socket,
                sockopt::TcpUserTimeout,
                &((self.timeout + silence).as_millis() as u32),
            );
        }
    }

    fn credentials(&self, line: Line) -> Option<Credentials> {
        self.connections.get(&line)?.credentials
    }

    fn caller(&self, line: Line) -> Caller {
        let Connection { socket, credentials, .. } = &self.connections[&line];
        let origin = match *credentials {
            Some(Credentials { user, .. }) if user != nix::unistd::geteuid().as_raw() => {
                1 << 32 | u64::from(user)
            }
            Some(Credentials { process, .. }) => 2 << 32 | u64::from(process.cast_unsigned()),
            None => {
                let name: Option<SockaddrStorage> = socket::getpeername(socket.as_raw_fd()).ok();
                let four = name.and_then(|it| Some(it.as_sockaddr_in()?.ip().to_bits().into()));
                four.or_else(|| Some(FxBuildHasher.hash_one(name?.as_sockaddr_in6()?.ip()))).unwrap_or(0)
            }
        };
        // A new descriptor gets the lowest number that is free.
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
        Caller { origin, descriptors_left: limit.saturating_sub(socket.as_raw_fd() as usize + 1) }
    }

    fn send(&mut self, line: Line, record: &Record, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let connection = self.connections.get_mut(&line).ok_or(io::ErrorKind::BrokenPipe)?;
        let files: Vec<RawFd> = files.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!files.is_empty()).then_some(ControlMessage::ScmRights(&files));
        // A line carries a handful of records in its life, so its buffer always has room for one.
        let sent = socket::sendmsg::<()>(
            connection.socket.as_raw_fd(),
            &[IoSlice::new(record.as_bytes())],
            rights.as_slice(),
            MsgFlags::MSG_NOSIGNAL,
            None,
        );
        let sent = match sent {
            Err(
                cause @ (Errno::ECONNRESET | Errno::ETIMEDOUT | Errno::EHOSTUNREACH | Errno::ENETUNREACH),
            ) => {
                connection.failure = Some(cause);
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            sent => sent?,
        };
        if sent == size_of::<Record>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    fn hang_up(&mut self, line: Line) {
        // Closing is not enough while a child that has yet to `exec` holds the socket too.
        if let Some(socket) = self.detach(line) {
            let _ = socket::shutdown(socket.as_raw_fd(), socket::Shutdown::Both);
        }
    }

    fn detach(&mut self, line: Line) -> Option<Socket> {
        let Connection { socket, .. } = self.connections.remove(&line)?;
        let _ = self.epoll.delete(&socket);
        Some(socket)
    }

    fn next(&mut self) -> Option<LineEvent> {
        if self.ready.is_empty() {
            let mut events = [EpollEvent::empty(); 64];
            let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            self.ready.extend(events[..count].iter().map(EpollEvent::data));
        }
        while let Some(line) = self.ready.pop_front() {
            let event = match line {
                ..FIRST_LINE => self.accept(line),
                _ => self.serve(line).unwrap_or_else(|cause| Some(LineEvent::Closed(line, Some(cause)))),
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }
}
