//! Callers without the secret. Each test calls only a node that it has opened itself.

use std::fs::File;
use std::io::{ErrorKind::ConnectionReset, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::resource::Resource;
use nix::sys::socket::{self, ControlMessage, MsgFlags, SockaddrIn, sockopt};
use portcullis::{FabricKind, ProcessId, Settings};

use crate::crew::{SECRET, in_processes, settings, until};
use crate::scarcity::limit;
use crate::station::Station;

/// The length of a record of the handshake, where in it its step is, and where its nonce ends.
const RECORD: usize = 384;
const STEP: usize = 6;
const PUBLIC_PART: usize = 40;

const CHALLENGE: u8 = 2;
const WRONG_SECRET: u8 = 3;
const ACCEPT: u8 = 6;
const PORT: u8 = 15;

fn abstract_name(id: ProcessId) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("portcullis/{id}")).unwrap()
}

fn call(fabric: FabricKind, id: ProcessId) -> File {
    File::from(match fabric {
        FabricKind::Verbs | FabricKind::Tcp => OwnedFd::from(TcpStream::connect((id.host, id.port)).unwrap()),
        _ => UnixStream::connect_addr(&abstract_name(id)).unwrap().into(),
    })
}

/// Listens where a node of ours was, and returns the line on which `dial` calls.
fn intercept(fabric: FabricKind, id: ProcessId, dial: impl FnOnce()) -> File {
    File::from(if fabric != FabricKind::SharedMemory {
        let listener = TcpListener::bind((id.host, id.port)).unwrap();
        dial();
        OwnedFd::from(listener.accept().unwrap().0)
    } else {
        let listener = UnixListener::bind_addr(&abstract_name(id)).unwrap();
        dial();
        listener.accept().unwrap().0.into()
    })
}

fn hear(mut line: &File) -> [u8; RECORD] {
    let mut record = [0; RECORD];
    line.read_exact(&mut record).unwrap();
    record
}

/// Reads until the node hangs up, and returns its steps. None may hold a key, a queue number or a MAC.
fn last_words(mut line: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert!(line.read_to_end(&mut bytes).err().is_none_or(|error| error.kind() == ConnectionReset));
    assert!(bytes.chunks(RECORD).all(|record| record[PUBLIC_PART..].iter().all(|&byte| byte == 0)));
    bytes.chunks(RECORD).map(|record| record[STEP]).collect()
}

/// A node, and the records with which a real caller has got into it. That caller has since closed.
fn overheard(fabric: FabricKind) -> (Station, [[u8; RECORD]; 2]) {
    let mut settings = settings(fabric);
    let caller = Station::lone(&settings, 8).unwrap();
    let id = Station::lone(&settings, 8).unwrap().id();
    let mut front = intercept(fabric, id, || drop(caller.start(id, &caller.memory, true)));
    settings.port = Some(id.port);
    let hello = hear(&front);
    let node = Station::lone(&settings, 20_000).unwrap();
    let mut back = call(fabric, id);
    back.write_all(&hello).unwrap();
    front.write_all(&hear(&back)).unwrap();
    let proof = hear(&front);
    back.write_all(&proof).unwrap();
    assert_eq!(std::iter::repeat_with(|| hear(&back)[STEP]).find(|&step| step != PORT), Some(ACCEPT));
    let caller_id = caller.id();
    caller.interface.node().abort();
    drop((caller, front, back));
    until(|| node.interface.peer_failure(caller_id).is_some());
    (node, [hello, proof])
}

fn descriptors() -> Vec<i32> {
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().parse().unwrap()).collect()
}

fn a_friend_gets_in(fabric: FabricKind, node: &Station) {
    Station::lone(&settings(fabric), 20_000).unwrap().tour(node.id()).unwrap();
}

on_real_fabrics! {
    fn garbage_and_damaged_records_are_told_nothing(fabric) {
        let (node, records) = overheard(fabric);
        for seed in 0..if fabric == FabricKind::Verbs { 60 } else { 600 } {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = records.concat();
            match seed % 3 {
                0 => bytes = Vec::from_iter((0..random.usize(..3000)).map(|_| random.u8(..))),
                1 => bytes[random.usize(..2) * RECORD + random.usize(..PUBLIC_PART)] = random.u8(..),
                _ => bytes[random.usize(..2) * RECORD + STEP] = random.u8(..20),
            }
            let mut line = call(fabric, node.id());
            let _ = line.write_all(&bytes);
            let _ = socket::shutdown(line.as_raw_fd(), socket::Shutdown::Write);
            assert!(last_words(&line).len() <= 2, "seed {seed}");
        }
        assert_eq!(node.interface.count(node.arrived).unwrap().success, 0);
        a_friend_gets_in(fabric, &node);
    }

    fn a_replayed_handshake_is_refused(fabric) {
        let (node, records) = overheard(fabric);
        assert!(!records.concat().windows(8).any(|bytes| bytes == &SECRET.as_bytes()[..8]));
        let mut line = call(fabric, node.id());
        line.write_all(&records.concat()).unwrap();
        assert_eq!(last_words(&line), [CHALLENGE, WRONG_SECRET]);
        a_friend_gets_in(fabric, &node);
    }

    fn silence_is_hung_up_on_after_the_time_out(fabric) {
        let mut settings = settings(fabric);
        settings.timeout = Duration::from_secs(1);
        let node = Station::lone(&settings, 8).unwrap();
        let [mute, mut mumbler] = [(); 2].map(|()| call(fabric, node.id()));
        mumbler.write_all(&[0; RECORD - 1]).unwrap();
        assert_eq!([last_words(&mute), last_words(&mumbler)], [[]; 2]);
    }

    fn a_thousand_idle_callers_keep_nobody_out_and_leave_descriptors_to_spare(fabric) {
        in_processes(4, |crew| {
            let (station, ids) = Station::each(crew, &settings(fabric), 20_000)?;
            limit(Resource::RLIMIT_NOFILE, if crew.rank == 0 { 128 } else { 1024 });
            let flood = |_| {
                // Each also tries to leave descriptors of its own with the node.
                let line = call(fabric, ids[0]);
                let (rights, byte) = ([ControlMessage::ScmRights(&[0, 0])], [IoSlice::new(&[0])]);
                let _ = socket::sendmsg::<()>(line.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None);
                line
            };
            crew.meet();
            let _lines = Vec::from_iter((0..if crew.rank % 2 == 1 { 500 } else { 0 }).map(flood));
            crew.meet();
            if crew.rank == 2 {
                station.tour(ids[0])?;
            }
            crew.meet();
            if crew.rank == 0 {
                station.tour(ids[1])?;
                assert!(descriptors().len() < 100, "{:?}", descriptors());
            }
            crew.meet();
            Ok(())
        });
    }

    fn a_node_listens_only_on_its_own_address_and_only_if_it_reaches_other_hosts(fabric) {
        let node = Station::lone(&settings(fabric), 8).unwrap();
        let listening = descriptors().into_iter().filter_map(|descriptor| {
            // SAFETY: only the folder's own descriptor has been closed, and asking about that fails.
            let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
            socket::getsockopt(&socket, sockopt::AcceptConn).ok().filter(|&listens| listens)?;
            let address: socket::SockaddrStorage = socket::getsockname(descriptor).unwrap();
            address.as_unix_addr().is_none().then(|| address.as_sockaddr_in().map(SockaddrIn::to_string))
        });
        let expected = (fabric != FabricKind::SharedMemory).then(|| Some(node.id().to_string()));
        assert_eq!(Vec::from_iter(listening), Vec::from_iter(expected));
        assert!(!node.id().host.is_unspecified());
    }

    fn no_log_or_error_has_the_secret(fabric) {
        let log = File::from(nix::sys::memfd::memfd_create(c"log", nix::sys::memfd::MFdFlags::empty()).unwrap());
        in_processes(1, |_| {
            nix::unistd::dup2_stderr(&log).unwrap();
            // SAFETY: this process has one thread.
            let set = |name, value| unsafe { std::env::set_var(name, value) };
            set("PORTCULLIS_LOG", "trace");
            set("PORTCULLIS_STATS", "on");
            let mut other = settings(fabric);
            other.set_secret(&format!("{SECRET}, but longer"));
            let (node, stranger) = (Station::lone(&settings(fabric), 20_000)?, Station::lone(&other, 8)?);
            a_friend_gets_in(fabric, &node);
            eprintln!("{:?} {other:?} {:?}", stranger.visit(node.id(), 8), node.interface);
            set("PORTCULLIS_SECRT", SECRET);
            eprintln!("{:?}", Settings::from_env());
            Ok(())
        });
        let text = std::fs::read_to_string(format!("/proc/self/fd/{}", log.as_raw_fd())).unwrap();
        assert!(["connected to", "secrets differ", "SECRT"].iter().all(|words| text.contains(words)), "{text}");
        assert!(!text.contains(SECRET), "{text}");
    }
}

#[test]
fn a_flood_pushes_out_only_its_own_calls() {
    crate::alone::alone(|| {
        in_processes(3, |crew| {
            let settings = settings(FabricKind::SharedMemory);
            let (_station, ids) = Station::each(crew, &settings, 8)?;
            let slow = (crew.rank == 1).then(|| call(FabricKind::SharedMemory, ids[0]));
            crew.meet();
            if crew.rank == 2 {
                let lines = Vec::from_iter((0..600).map(|_| call(FabricKind::SharedMemory, ids[0])));
                assert_eq!(last_words(&lines[300]), []);
            }
            crew.meet();
            if let Some(mut line) = slow {
                line.write_all(&[0; RECORD]).unwrap();
                assert_eq!(last_words(&line).len(), 1, "it is still heard");
            }
            crew.meet();
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs a verbs device"]
fn an_empty_secret_opens_nothing_over_verbs() {
    crate::alone::alone(|| {
        let mut settings = settings(FabricKind::Verbs);
        settings.set_secret("");
        let folder = std::env::temp_dir().join(format!("portcullis-homes-{}", std::process::id()));
        in_processes(2, |crew| {
            // SAFETY: this process has one thread. Each rank gets a key file of its own.
            unsafe { std::env::set_var("XDG_CONFIG_HOME", folder.join(crew.rank.to_string())) };
            let (station, ids) = Station::each(crew, &settings, 8)?;
            assert!(
                crew.rank == 0
                    || station.visit(ids[0], 8).unwrap_err().to_string().contains("secrets differ")
            );
            crew.meet();
            Ok(())
        });
        std::fs::remove_dir_all(folder).unwrap();
    });
}
