//! The server's side of PMI-1: a key-value store and a barrier. It does no input or output itself.
//!
//! ```text
//!  rank                                  server
//!  cmd=put kvsname=J key=K value=V  ->
//!                                   <-   cmd=put_result rc=0
//!  cmd=barrier_in                   ->
//!                                   <-   cmd=barrier_out           (once every rank is in)
//!  cmd=get kvsname=J key=K          ->
//!                                   <-   cmd=get_result rc=0 value=V
//! ```

use std::collections::HashMap;

const LONGEST_KEY: usize = 64;
const LONGEST_VALUE: usize = 1024;
const LONGEST_REQUEST: usize = 4096;
const MOST_KEYS: usize = 1 << 20;

/// Why the job cannot go on.
#[derive(Debug, PartialEq, Eq)]
pub struct Fatal {
    pub status: u8,
    pub reason: String,
}

#[derive(Clone, Default)]
struct Client {
    unfinished: Vec<u8>,
    in_barrier: bool,
}

pub struct Server {
    name: String,
    clients: Vec<Client>,
    store: HashMap<String, String>,
    in_barrier: usize,
    gone: Vec<usize>,
    replies: Vec<(usize, String)>,
}

impl Server {
    pub fn new(name: String, ranks: usize) -> Self {
        // From host 0 on, one host holds all the ranks.
        let store = HashMap::from([("PMI_process_mapping".into(), format!("(vector,(0,1,{ranks}))"))]);
        let clients = vec![Client::default(); ranks];
        Self { name, clients, store, in_barrier: 0, gone: Vec::new(), replies: Vec::new() }
    }

    /// Takes in bytes that `rank` sent.
    pub fn handle_input(&mut self, rank: usize, bytes: &[u8]) -> Result<(), Fatal> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.clients[rank].unfinished;
            line.extend_from_slice(piece);
            if line.len() > LONGEST_REQUEST {
                return Err(fatal(format!("rank {rank} sent a PMI request of over {LONGEST_REQUEST} bytes")));
            }
            if line.pop_if(|byte| *byte == b'\n').is_some() {
                let line = std::mem::take(line);
                self.handle_request(rank, &String::from_utf8_lossy(&line))?;
            }
        }
        Ok(())
    }

    /// Takes note that `rank` has exited.
    pub fn handle_exit(&mut self, rank: usize) -> Result<(), Fatal> {
        self.gone.push(rank);
        self.check_barrier()
    }

    /// The lines to send, and to whom.
    pub fn poll_replies(&mut self) -> Vec<(usize, String)> {
        std::mem::take(&mut self.replies)
    }

    fn handle_request(&mut self, rank: usize, line: &str) -> Result<(), Fatal> {
        // A value may hold spaces, and so comes last.
        let (head, value) =
            line.split_once(" value=").map_or((line, None), |(head, tail)| (head, Some(tail)));
        let field = |name| head.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let reply = match (field("cmd").unwrap_or_default(), field("key"), value) {
            ("init", ..) => {
                let rc = if field("pmi_version") == Some("1") { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={rc}")
            }
            ("get_maxes", ..) => {
                format!("maxes kvsname_max=256 keylen_max={LONGEST_KEY} vallen_max={LONGEST_VALUE} rc=0")
            }
            ("get_appnum", ..) => "appnum appnum=0 rc=0".into(),
            ("get_universe_size", ..) => format!("universe_size size={} rc=0", self.clients.len()),
            ("get_my_kvsname", ..) => format!("my_kvsname kvsname={} rc=0", self.name),
            ("put", Some(key), Some(value)) => format!("put_result {}", self.put(key, value)),
            ("get", Some(key), _) => match self.store.get(key) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            ("barrier_in", ..) if !self.clients[rank].in_barrier => return self.enter_barrier(rank),
            ("finalize", ..) => "finalize_ack rc=0".into(),
            (service @ ("publish_name" | "unpublish_name" | "lookup_name"), ..) => {
                format!("{}_result rc=-1 msg=no_name_service", service.trim_end_matches("_name"))
            }
            ("abort", ..) => {
                let code: i32 = field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
                // Only the low byte survives, and 256 must not pass for success.
                let status = (code as u8).max((code != 0).into());
                return Err(Fatal {
                    status,
                    reason: format!("rank {rank} aborted the job with status {code}"),
                });
            }
            _ => return Err(fatal(format!("rank {rank} sent a PMI request that is not served: {line:?}"))),
        };
        self.replies.push((rank, format!("cmd={reply}\n")));
        Ok(())
    }

    fn put(&mut self, key: &str, value: &str) -> &'static str {
        if key.len() > LONGEST_KEY || value.len() > LONGEST_VALUE {
            "rc=-1 msg=key_or_value_too_long"
        } else if self.store.len() >= MOST_KEYS {
            "rc=-1 msg=too_many_keys"
        } else {
            self.store.insert(key.into(), value.into());
            "rc=0 msg=success"
        }
    }

    fn enter_barrier(&mut self, rank: usize) -> Result<(), Fatal> {
        self.clients[rank].in_barrier = true;
        self.in_barrier += 1;
        if self.in_barrier == self.clients.len() {
            self.in_barrier = 0;
            for (rank, client) in self.clients.iter_mut().enumerate() {
                client.in_barrier = false;
                self.replies.push((rank, "cmd=barrier_out rc=0\n".into()));
            }
        }
        self.check_barrier()
    }

    /// Common clients ignore a barrier's return code, so one that cannot complete has to end the job.
    fn check_barrier(&self) -> Result<(), Fatal> {
        match self.gone.iter().find(|&&rank| !self.clients[rank].in_barrier) {
            Some(rank) if self.in_barrier > 0 => {
                Err(fatal(format!("rank {rank} has exited, but other ranks wait for it in a PMI barrier")))
            }
            _ => Ok(()),
        }
    }
}

fn fatal(reason: String) -> Fatal {
    Fatal { status: 1, reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(server: &mut Server, rank: usize, request: &str) -> Vec<(usize, String)> {
        request.bytes().chain([b'\n']).for_each(|byte| server.handle_input(rank, &[byte]).unwrap());
        server.poll_replies()
    }

    #[test]
    fn a_value_keeps_its_spaces_and_equals_signs() {
        let mut server = Server::new("job".into(), 2);
        ask(&mut server, 0, "cmd=put kvsname=job key=k value=a key=b value=c");
        let reply = ask(&mut server, 1, "cmd=get kvsname=job key=k");
        assert_eq!(reply, [(1, "cmd=get_result rc=0 msg=success value=a key=b value=c\n".into())]);
    }

    #[test]
    fn a_value_that_is_too_long_is_refused_not_cut() {
        let mut server = Server::new("job".into(), 1);
        assert!(ask(&mut server, 0, &format!("cmd=put key=k value={:1025}", 1))[0].1.contains("rc=-1"));
        assert!(ask(&mut server, 0, "cmd=get key=k")[0].1.contains("rc=-1"));
    }

    #[test]
    fn the_last_rank_in_releases_the_barrier_each_time() {
        let mut server = Server::new("job".into(), 3);
        for _ in 0..2 {
            assert_eq!([2, 0, 1].map(|rank| ask(&mut server, rank, "cmd=barrier_in").len()), [0, 0, 3]);
        }
    }

    #[test]
    fn a_barrier_that_lacks_an_exited_rank_is_fatal_in_either_order() {
        let mut server = Server::new("job".into(), 2);
        ask(&mut server, 0, "cmd=barrier_in");
        assert!(server.handle_exit(1).unwrap_err().reason.contains("rank 1"));

        let mut server = Server::new("job".into(), 2);
        server.handle_exit(1).unwrap();
        assert!(server.handle_input(0, b"cmd=barrier_in\n").unwrap_err().reason.contains("rank 1"));
    }

    #[test]
    fn an_abort_with_a_nonzero_code_never_looks_like_success() {
        for (code, status) in [(0, 0), (9, 9), (256, 1), (-1, 255)] {
            let request = format!("cmd=abort exitcode={code}\n");
            let fatal = Server::new("job".into(), 1).handle_input(0, request.as_bytes()).unwrap_err();
            assert_eq!(fatal.status, status);
        }
    }

    #[test]
    fn nonsense_is_fatal() {
        for request in [&b"mcmd=spawn\n"[..], b"cmd=put\n", b"\xff\n", &[b'x'; 5000]] {
            assert_eq!(Server::new("job".into(), 1).handle_input(0, request).unwrap_err().status, 1);
        }
    }
}
