//! The side channel on real sockets.
//!
//! A node's id names both an abstract Unix socket, which leaves no file behind, and a TCP port.
//! The port is opened only by a node with an adapter, and only on the id's address.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::net::if_::InterfaceFlags;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    SockaddrIn, UnixAddr, sockopt,
};
use rustc_hash::FxHashMap;
use zerocopy::{FromZeros, IntoBytes};

use super::{Credentials, Identity, Line, LineEvent, Medium, Record, Switchboard};
use crate::{Error, ProcessId, Result, Settings, clock};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
const LOCAL_LISTENER: Line = 0;
const NETWORK_LISTENER: Line = 1;

/// Portals programs choose pids below 1024, which are not an ordinary user's TCP ports.
const LOW_PORTS_START_AT: u16 = 28_000;

struct Connection {
    socket: OwnedFd,
    credentials: Option<Credentials>,
    dialling: bool,
    record: Box<Record>,
    received: usize,
    files: Vec<OwnedFd>,
}

pub(in crate::fabric) struct Sockets {
    id: ProcessId,
    epoll: Epoll,
    /// Bound even where it does not listen, for that is what reserves the id on this host.
    local: OwnedFd,
    network: Option<OwnedFd>,
    connections: FxHashMap<Line, Connection>,
    ready: VecDeque<Line>,
    next_line: Line,
    /// Given up for a moment to turn a caller away when descriptors have run out.
    spare: Option<OwnedFd>,
    patience: Duration,
}

/// This host's address where no RoCE GID gives one: IP over InfiniBand first, and loopback last.
pub(in crate::fabric) fn host_address() -> Ipv4Addr {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let usable =
        interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING)).filter_map(|interface| {
            let address = interface.address?.as_sockaddr_in()?.ip();
            Some((
                address.is_loopback(),
                address.is_link_local(),
                !interface.interface_name.starts_with("ib"),
                address,
            ))
        });
    usable
        .min_by_key(|&(loopback, link_local, not_infiniband, _)| (loopback, link_local, not_infiniband))
        .map_or(Ipv4Addr::LOCALHOST, |(.., address)| address)
}

fn local_address(id: ProcessId) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("portcullis/{id}").as_bytes())
}

fn network_address(id: ProcessId) -> SocketAddrV4 {
    SocketAddrV4::new(id.host, if id.port < 1024 { LOW_PORTS_START_AT + id.port } else { id.port })
}

/// Takes an id, or any free one if `port` is `None`.
fn claim(
    host: Ipv4Addr,
    port: Option<u16>,
    network: bool,
) -> io::Result<(ProcessId, OwnedFd, Option<OwnedFd>)> {
    let mut id = ProcessId { host, port: port.unwrap_or_else(|| fastrand::u16(1024..u16::MAX)) };
    let mut listener = None;
    if network {
        let bound =
            TcpListener::bind(if port.is_some() { network_address(id) } else { SocketAddrV4::new(host, 0) })?;
        bound.set_nonblocking(true)?;
        id.port = port.unwrap_or(bound.local_addr()?.port());
        listener = Some(bound.into());
    }
    // To Portals programs the highest port means "any".
    if id.port == u16::MAX {
        return Err(Errno::EADDRINUSE.into());
    }
    let local = socket::socket(AddressFamily::Unix, SockType::Stream, FLAGS, None)?;
    socket::bind(local.as_raw_fd(), &local_address(id)?)?;
    Ok((id, local, listener))
}

impl Sockets {
    pub fn bind(host: Ipv4Addr, settings: &Settings, local: bool, network: bool) -> Result<Self> {
        let mut claimed = claim(host, settings.port, network);
        for _ in 0..100 {
            if settings.port.is_none()
                && claimed.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse)
            {
                claimed = claim(host, None, network);
            }
        }
        let place = format!("listen on {host}:{}", settings.port.unwrap_or(0));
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
            epoll,
            spare: local_socket.try_clone().ok(),
            local: local_socket,
            network,
            connections: FxHashMap::default(),
            ready: VecDeque::new(),
            next_line: NETWORK_LISTENER + 1,
            patience: settings.timeout,
        })
    }

    /// Readable while [`Switchboard::next`] has something.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    fn adopt(&mut self, socket: OwnedFd, medium: Medium, dialling: bool) -> io::Result<Line> {
        let credentials = match medium {
            Medium::Local => Some(socket::getsockopt(&socket, sockopt::PeerCredentials)?),
            Medium::Network => {
                // The peer's kernel answers the probes, so a process that is only stopped stays alive.
                let interval = (self.patience.as_secs() as u32 / 4).max(1);
                socket::setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
                socket::setsockopt(&socket, sockopt::KeepAlive, &true)?;
                socket::setsockopt(&socket, sockopt::TcpKeepIdle, &interval)?;
                socket::setsockopt(&socket, sockopt::TcpKeepInterval, &interval)?;
                socket::setsockopt(&socket, sockopt::TcpUserTimeout, &(self.patience.as_millis() as u32))?;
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
        let record = Box::new(Record::new_zeroed());
        self.connections.insert(
            line,
            Connection { socket, credentials, dialling, record, received: 0, files: Vec::new() },
        );
        Ok(line)
    }

    fn accept(&mut self, medium: Medium) -> Option<LineEvent> {
        let listener = if medium == Medium::Local { &self.local } else { self.network.as_ref()? }.as_raw_fd();
        // SAFETY: the descriptor is new, and ours alone.
        let accept =
            || socket::accept4(listener, FLAGS).map(|socket| unsafe { OwnedFd::from_raw_fd(socket) });
        match accept() {
            Ok(socket) => Some(LineEvent::Incoming(self.adopt(socket, medium, false).ok()?, medium)),
            Err(Errno::EMFILE | Errno::ENFILE) => {
                tracing::warn!(
                    "turned a caller away: out of file descriptors; raise the limit with `ulimit -n`"
                );
                self.spare = None;
                drop(accept());
                self.spare = self.local.try_clone().ok();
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
            Ok(0) => return Ok(Some(LineEvent::Closed(line, None))),
            Ok(count) => connection.received += count,
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        Ok((connection.received == size_of::<Record>()).then(|| {
            connection.received = 0;
            LineEvent::Heard(line, connection.record.clone(), std::mem::take(&mut connection.files))
        }))
    }
}

impl Connection {
    /// Reads on in the current record, and takes the two descriptors at most that come with it.
    fn receive(&mut self) -> nix::Result<usize> {
        let mut space = nix::cmsg_space!([RawFd; 253]);
        let mut rest = [IoSliceMut::new(&mut self.record.as_mut_bytes()[self.received..])];
        let message = socket::recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut rest,
            Some(&mut space),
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

impl Switchboard for Sockets {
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
        let family = if medium == Medium::Local { AddressFamily::Unix } else { AddressFamily::Inet };
        let socket = socket::socket(family, SockType::Stream, FLAGS, None)?;
        let connected = match medium {
            Medium::Local => socket::connect(socket.as_raw_fd(), &local_address(to)?),
            Medium::Network => socket::connect(socket.as_raw_fd(), &SockaddrIn::from(network_address(to))),
        };
        match connected {
            Ok(()) | Err(Errno::EINPROGRESS) => self.adopt(socket, medium, true),
            Err(cause) => Err(cause.into()),
        }
    }

    fn credentials(&self, line: Line) -> Option<Credentials> {
        self.connections.get(&line)?.credentials
    }

    fn send(&mut self, line: Line, record: &Record, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let socket = self.connections.get(&line).ok_or(io::ErrorKind::BrokenPipe)?.socket.as_raw_fd();
        let files: Vec<RawFd> = files.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!files.is_empty()).then_some(ControlMessage::ScmRights(&files));
        // A line carries a handful of records in its life, so its buffer always has room for one.
        let sent = socket::sendmsg::<()>(
            socket,
            &[IoSlice::new(record.as_bytes())],
            rights.as_slice(),
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        if sent == size_of::<Record>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    fn hang_up(&mut self, line: Line) {
        // Closing is not enough while a forked child holds the socket too.
        if let Some(connection) = self.connections.remove(&line) {
            let _ = self.epoll.delete(&connection.socket);
            let _ = socket::shutdown(connection.socket.as_raw_fd(), socket::Shutdown::Both);
        }
    }

    fn next(&mut self) -> Option<LineEvent> {
        if self.ready.is_empty() {
            let mut events = [EpollEvent::empty(); 64];
            let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            self.ready.extend(events[..count].iter().map(EpollEvent::data));
        }
        while let Some(line) = self.ready.pop_front() {
            let event = match line {
                LOCAL_LISTENER => self.accept(Medium::Local),
                NETWORK_LISTENER => self.accept(Medium::Network),
                _ => self.serve(line).unwrap_or_else(|cause| Some(LineEvent::Closed(line, Some(cause)))),
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }
}
