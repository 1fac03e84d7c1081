//! The channels beneath the NCCL plugin. They need an adapter, real or simulated, or TCP.

use std::sync::OnceLock;

use portcullis::channel::{
    Endpoint, Handle, MAX_PARTS, MAX_RECEIVES, MAX_SENDS, Memory, Placement, Receiver, Request, Sender, Span,
};
use portcullis::sim::{Process, World};
use portcullis::{Buffer, ErrorKind, Result, Settings};

use crate::harness::{Fabric, SIZES, pattern};

/// Declares tests that take [`Settings`], and runs each on soft-RoCE and on every simulated adapter.
/// One that is marked `#[and(tcp)]` runs over TCP too.
macro_rules! on_every_adapter {
    ($($(#[and($tcp:ident)])? fn $name:ident($settings:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn behaviour($settings: &Settings) -> Result<()> $body

            #[test]
            #[ignore = "needs a verbs device"]
            fn verbs() {
                behaviour(&Fabric::Verbs.settings()).unwrap();
            }

            $(#[test]
            fn $tcp() {
                behaviour(&Fabric::Tcp.settings()).unwrap();
            })?

            #[test]
            fn simulated() {
                Fabric::simulated().for_each(|fabric| drop(fabric.run(1, |_| behaviour(&fabric.settings()))));
            }
        }
    )*};
}
pub(crate) use on_every_adapter;

/// Tries again until there is a value.
pub fn until<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    std::iter::repeat_with(|| attempt().transpose()).flatten().next().expect("it repeats for ever")
}

/// Two endpoints of one host. The receiving one is opened last, so a simulated process's adapter is its.
pub struct Hosts {
    sending: Endpoint,
    pub receiving: Endpoint,
}

impl Hosts {
    pub fn open(settings: &Settings) -> Result<Self> {
        Ok(Self { sending: Endpoint::open(settings)?, receiving: Endpoint::open(settings)? })
    }

    pub fn channel(&self) -> Result<(Sender, Receiver)> {
        let listener = self.receiving.listen();
        Ok((until(|| self.sending.connect(listener.handle()))?, until(|| listener.accept())?))
    }
}

pub fn ended(receiver: &Receiver, request: Request) -> Result<Vec<usize>> {
    until(|| Ok(receiver.test(request, &mut Default::default())?.map(<[_]>::to_vec)))
}

/// Sends one message into `target`, and returns its length as received.
pub fn transfer((sender, receiver): (&Sender, &Receiver), bytes: &[u8], target: Span<'_>) -> Result<usize> {
    let source = sender.register(&Buffer::from_slice(bytes)?, Placement::HOST)?;
    let receive = receiver.receive(&[(target, 0)])?.expect("there is room");
    let send = until(|| sender.send(source.span(0, bytes.len())?, 0))?;
    assert_eq!(until(|| sender.test(send))?, bytes.len());
    Ok(ended(receiver, receive)?[0])
}

fn inbox(receiver: &Receiver, length: usize) -> Result<(Buffer, Memory)> {
    let buffer = Buffer::zeroed(length)?;
    receiver.register(&buffer, Placement::HOST).map(|memory| (buffer, memory))
}

on_every_adapter! {
    #[and(tcp)]
    fn a_send_of_any_size_fills_the_start_of_its_receive_and_no_more(settings) {
        let (sender, receiver) = Hosts::open(settings)?.channel()?;
        for size in SIZES {
            let (buffer, memory) = inbox(&receiver, size + 9)?;
            assert_eq!(transfer((&sender, &receiver), &pattern(1, size), memory.span(1, size + 7)?)?, size);
            assert!(buffer.to_vec::<u8>() == [vec![0], pattern(1, size), vec![0; 8]].concat(), "{size} bytes");
        }
        Ok(())
    }

    #[and(tcp)]
    fn the_full_number_of_grouped_requests_is_in_flight_and_tags_pick_the_part(settings) {
        let (sender, receiver) = Hosts::open(settings)?.channel()?;
        let (buffer, target) = inbox(&receiver, MAX_SENDS)?;
        let source = sender.register(&Buffer::from_slice(&pattern(2, MAX_SENDS))?, Placement::HOST)?;
        assert_eq!(sender.send(Span::default(), 0)?, None);
        let mut receives = Vec::new();
        for group in 0..MAX_RECEIVES {
            let part = |tag| (target.span(group * MAX_PARTS + tag, 1).unwrap(), tag as i32);
            receives.push(receiver.receive(&std::array::from_fn::<_, MAX_PARTS, _>(part))?.unwrap());
        }
        assert_eq!(receiver.receive(&[(Span::default(), 0)])?, None);
        let mut sends = Vec::new();
        for index in (0..MAX_SENDS).map(|index| index ^ 5) {
            sends.push(until(|| sender.send(source.span(index, 1)?, (index % MAX_PARTS) as i32))?);
            assert_eq!(sender.send(Span::default(), -1)?, None);
        }
        for receive in receives {
            assert_eq!(ended(&receiver, receive)?, [1; MAX_PARTS]);
        }
        assert_eq!(buffer.to_vec::<u8>(), pattern(2, MAX_SENDS));
        sends.into_iter().try_for_each(|send| until(|| sender.test(send)).map(|length| assert_eq!(length, 1)))
    }

    #[and(tcp)]
    fn a_send_larger_than_its_receive_fails_at_both_ends_and_the_channel_goes_on(settings) {
        let (sender, receiver) = Hosts::open(settings)?.channel()?;
        let (buffer, target) = inbox(&receiver, 9)?;
        let source = sender.register(&Buffer::from_slice(&[7_u8; 9])?, Placement::HOST)?;
        let receive = receiver.receive(&[(target.span(0, 8)?, 0)])?.unwrap();
        let refusal = until(|| sender.send(source.span(0, 9)?, 0)).unwrap_err();
        assert!(refusal.to_string().contains("9 bytes with tag 0 is larger than its receive of 8"), "{refusal}");
        assert_eq!(ended(&receiver, receive).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(buffer.to_vec::<u8>(), [0; 9]);
        assert_eq!(transfer((&sender, &receiver), b"next", target.span(0, 9)?)?, 4);
        Ok(())
    }

    fn closing_with_work_in_flight_spares_the_other_channels_to_that_peer(settings) {
        const LENGTH: usize = 50_000;
        let hosts = Hosts::open(settings)?;
        let (spared_sender, spared_receiver) = hosts.channel()?;
        for first_to_go in ["target", "receiver", "source", "sender"] {
            let (sender, receiver) = hosts.channel()?;
            let (buffer, target) = inbox(&receiver, LENGTH)?;
            let source = sender.register(&Buffer::from_slice(&pattern(3, LENGTH))?, Placement::HOST)?;
            (0..8).try_for_each(|_| receiver.receive(&[(target.span(0, LENGTH)?, 0)]).map(drop))?;
            (0..4).try_for_each(|_| until(|| sender.send(source.span(0, LENGTH)?, 0)).map(drop))?;
            match first_to_go {
                "target" => drop(target),
                "receiver" => drop(receiver),
                "source" => drop(source),
                _ => drop(sender),
            }
            assert!(buffer.to_vec::<u8>() == pattern(3, LENGTH), "the {first_to_go} went before the writes ended");
        }
        assert_eq!(transfer((&spared_sender, &spared_receiver), b"", Span::default())?, 0);
        Ok(())
    }

    #[and(tcp)]
    fn the_other_end_hears_of_a_close_and_keeps_what_had_arrived(settings) {
        let (sender, receiver) = Hosts::open(settings)?.channel()?;
        let [first, second] = [(); 2].map(|()| receiver.receive(&[(Span::default(), 0)]).unwrap().unwrap());
        until(|| sender.send(Span::default(), 0))?;
        drop(sender);
        assert_eq!(ended(&receiver, second).unwrap_err().kind(), ErrorKind::PeerFailed);
        assert_eq!(ended(&receiver, first)?, [0]);
        Ok(())
    }

    fn a_buffer_is_registered_once_for_all_channels_and_both_directions(settings) {
        const LENGTH: usize = 100_000;
        let hosts = Hosts::open(settings)?;
        let back = Hosts { sending: hosts.receiving.clone(), receiving: hosts.sending.clone() };
        let ((outward, _far), channels) = (back.channel()?, [hosts.channel()?, hosts.channel()?]);
        let (buffer, before) = (Buffer::zeroed(LENGTH)?, hosts.receiving.node().pinned_bytes());
        let pinned = || hosts.receiving.node().pinned_bytes() - before;
        let whole = outward.register(&buffer, Placement::HOST)?;
        let part = |index: usize| channels[index].1.register(&buffer.slice(10 + index * 5, 100)?, Placement::HOST);
        let parts = [part(0)?, part(1)?];
        assert_eq!(pinned(), LENGTH);
        drop(whole);
        // Nobody vouches for the upper half any more, so it may be other memory by now.
        let upper = outward.register(&buffer.slice(LENGTH / 2, LENGTH / 2)?, Placement::HOST)?;
        assert_eq!(pinned(), LENGTH + LENGTH / 2);
        for ((sender, receiver), part) in channels.iter().zip(&parts) {
            transfer((sender, receiver), b"hello", part.span(0, 5)?)?;
        }
        assert_eq!(&buffer.to_vec::<u8>()[10..20], b"hellohello");
        let with_all = hosts.receiving.node().pinned_bytes();
        drop((parts, upper));
        assert_eq!(with_all - hosts.receiving.node().pinned_bytes(), LENGTH + LENGTH / 2);
        Ok(())
    }

    fn a_large_send_spreads_over_four_queue_pairs_and_a_close_waits_for_all(settings) {
        const LENGTH: usize = 300_001;
        let hosts = Hosts::open(settings)?;
        let (sender, receiver) = hosts.channel()?;
        let (buffer, target) = inbox(&receiver, LENGTH)?;
        while hosts.sending.queue_pairs_to(hosts.receiving.node().id()) < 4 {
            transfer((&sender, &receiver), &pattern(4, LENGTH), target.span(0, LENGTH)?)?;
        }
        let source = sender.register(&Buffer::from_slice(&pattern(5, LENGTH))?, Placement::HOST)?;
        let receive = receiver.receive(&[(target.span(0, LENGTH)?, 0)])?.unwrap();
        let queue_pairs = || Process::current().map(|it| it.adapter().counts().queue_pairs);
        until(|| sender.send(source.span(0, LENGTH)?, 0))?;
        drop(sender);
        assert_eq!(ended(&receiver, receive)?, [LENGTH]);
        assert!(buffer.to_vec::<u8>() == pattern(5, LENGTH) && queue_pairs().is_none_or(|count| count == 4));
        Ok(())
    }

    #[and(tcp)]
    fn a_closed_listener_refuses(settings) {
        let hosts = Hosts::open(settings)?;
        let handle = hosts.receiving.listen().handle();
        let refusal = until(|| hosts.sending.connect(handle)).err().unwrap();
        assert!(refusal.to_string().contains("its listener is closed"), "{refusal}");
        Ok(())
    }
}

#[test]
fn a_peer_that_dies_or_goes_silent_fails_the_requests_of_either_end() {
    for seed in 0..16 {
        let (handle, victim) = (OnceLock::<Handle>::new(), seed as u32 % 2);
        let run = World::new(2, seed).run(|process| {
            let mut settings = Settings::default();
            settings.outage = settings.timeout;
            let endpoint = Endpoint::open(&settings).unwrap();
            let listener = endpoint.listen();
            if process.rank() == 0 {
                handle.set(listener.handle()).unwrap();
            }
            process.rendezvous();
            let (buffer, mut left) = (Buffer::zeroed(100_000).unwrap(), 1 + process.random(4));
            let mut count_down = || {
                left = left.wrapping_sub(1);
                if process.rank() == victim && left == 0 {
                    if seed % 4 < 2 { process.kill() } else { process.cut_off() }
                }
            };
            let mut stream = || -> Result<()> {
                if process.rank() == 0 {
                    let receiver = until(|| listener.accept())?;
                    let memory = receiver.register(&buffer, Placement::HOST)?;
                    loop {
                        let receive = until(|| receiver.receive(&[(memory.span(0, buffer.len())?, 0)]))?;
                        count_down();
                        ended(&receiver, receive)?;
                    }
                }
                let sender = until(|| endpoint.connect(*handle.get().unwrap()))?;
                let memory = sender.register(&buffer, Placement::HOST)?;
                loop {
                    let send = until(|| sender.send(memory.span(0, buffer.len())?, 0))?;
                    count_down();
                    until(|| sender.test(send))?;
                }
            };
            stream().unwrap_err()
        });
        let cause = run.unwrap().ranks.remove(1 - victim as usize).value.unwrap();
        assert!(cause.kind() == ErrorKind::PeerFailed && cause.to_string().contains("pid"), "{cause}");
    }
}
