//! The PMI server of `portcullis run`.

#[allow(dead_code, reason = "the rest is for the launcher")]
#[path = "../../../../tools/src/launch/pmi.rs"]
mod pmi;

const RANKS: usize = 2;

/// Between zero bytes, the ranks take turns to write. One that writes nothing exits.
pub fn serve(input: &[u8]) {
    let mut server = pmi::Server::new("job".into(), RANKS);
    let (mut asked, mut answered) = ([0; RANKS], [0; RANKS]);
    for (rank, bytes) in (0..RANKS).cycle().zip(input.split(|&byte| byte == 0)) {
        asked[rank] += bytes.iter().filter(|&&byte| byte == b'\n').count();
        let served =
            if bytes.is_empty() { server.handle_exit(rank) } else { server.handle_input(rank, bytes) };
        for (rank, reply) in server.poll_replies() {
            answered[rank] += 1;
            assert!(answered[rank] <= asked[rank], "rank {rank} did not ask for {reply:?}");
            assert!(reply.starts_with("cmd=") && reply.find('\n') == Some(reply.len() - 1), "{reply:?}");
        }
        if let Err(fatal) = served {
            return assert!(fatal.reason.starts_with("rank ") && !fatal.reason.contains('\n'), "{fatal:?}");
        }
    }
}
