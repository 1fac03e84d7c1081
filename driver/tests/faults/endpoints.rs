//! Endpoints whose peers start late, die and come back.

use nix::sys::signal::Signal;
use portcullis::endpoint::{Address, Endpoint};
use portcullis::{Buffer, ErrorKind, Node, Result};

use crate::crew::{Crew, TIMEOUT, assert_says, in_processes, settings, with_casualties};

fn addresses(crew: &Crew, endpoint: &Endpoint) -> Result<Vec<Address>> {
    let texts = crew.trade(endpoint.address().to_string().as_bytes());
    texts.iter().map(|text| String::from_utf8_lossy(text).parse()).collect()
}

on_real_fabrics! {
    fn a_death_fails_what_involves_the_dead_and_nothing_else(fabric) {
        let killed = with_casualties(3, |crew| {
            let endpoint = Endpoint::open(&Node::open(&settings(fabric))?)?;
            let (all, long) = (addresses(crew, &endpoint)?, Buffer::zeroed(1 << 20)?);
            if crew.rank != 0 {
                endpoint.send(&[crew.rank], all[0], 1)?;
                let _unreceived = endpoint.start_send(&long, all[0], 2)?;
                // Rank 1 is killed in this wait.
                return endpoint.receive_vec::<u8>(all[0], 3, TIMEOUT).map(drop);
            }
            endpoint.probe(all[1], 2, TIMEOUT)?;
            let waiting = [endpoint.start_send(&long, all[1], 9)?, endpoint.start_receive(&long, all[1], 9)?];
            crew.signal(1, Signal::SIGKILL);
            let pid = format!("pid {}", crew.pid(1));
            waiting.into_iter().for_each(|it| assert_says(&it.wait().unwrap_err(), ErrorKind::PeerFailed, &[&pid]));
            assert_says(&endpoint.send(&[0_u8], all[1], 9).unwrap_err(), ErrorKind::PeerFailed, &[&pid]);
            assert_eq!(endpoint.receive_vec::<u32>(all[1], 1, TIMEOUT)?.1, [1]);
            assert_eq!(endpoint.receive_vec::<u8>(None, 2, TIMEOUT)?.0.peer, all[2]);
            endpoint.send(&[0_u8], all[2], 3)
        });
        assert_eq!(killed, [1]);
    }

    fn a_server_that_is_down_is_an_error_and_is_reached_once_it_is_back(fabric) {
        in_processes(2, |crew| {
            let mut settings = settings(fabric);
            let endpoint = Endpoint::open(&Node::open(&settings)?)?;
            let all = addresses(crew, &endpoint)?;
            if crew.rank == 0 {
                endpoint.receive_vec::<u8>(None, 0, TIMEOUT)?;
                drop(endpoint);
                crew.meet();
                settings.port = Some(all[0].node().port);
                let again = Endpoint::open(&Node::open(&settings)?)?;
                crew.meet();
                return again.receive_vec::<u8>(all[1], 1, TIMEOUT).map(drop);
            }
            let byte = Buffer::zeroed(1)?;
            let parting = endpoint.start_receive(&byte, all[0], 0)?;
            endpoint.send(&[0_u8], all[0], 0)?;
            assert_says(&parting.wait().unwrap_err(), ErrorKind::PeerFailed, &["is gone"]);
            assert_says(&endpoint.send(&[0_u8], all[0], 1).unwrap_err(), ErrorKind::PeerFailed, &[]);
            endpoint.node().progress();
            crew.meet();
            crew.meet();
            endpoint.start_send_synchronous(&byte, all[0], 1)?.wait().map(drop)
        });
    }
}
