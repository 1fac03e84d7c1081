//! The tests, by name.

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::run::{Run, Samples};
use crate::{c_interface, collectives, flush, matching, messages, overlap, threads, transfers, windows};

/// What a test reports.
#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Latency,
    Rate,
    Bandwidth,
    /// The part of an operation that is hidden. Its samples are the parts that are not.
    Hidden,
}

impl Metric {
    pub fn default_size(self) -> usize {
        match self {
            Self::Latency | Self::Rate => 8,
            Self::Bandwidth => 1 << 20,
            Self::Hidden => 16 << 20,
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Latency => "us",
            Self::Rate => "Mmsg/s",
            Self::Bandwidth => "MB/s",
            Self::Hidden => "%",
        }
    }

    /// The figure for operations of `size` bytes that take `micros` each.
    pub fn figure(self, micros: f64, size: usize) -> f64 {
        match self {
            Self::Latency => micros,
            Self::Rate => 1.0 / micros,
            Self::Bandwidth => size as f64 / micros,
            Self::Hidden => 100.0 * (1.0 - micros).max(0.0),
        }
    }
}

pub struct Test {
    pub name: &'static str,
    about: &'static str,
    pub metric: Metric,
    pub takes_any_ranks: bool,
    pub run: fn(&Run<'_>) -> Result<Samples>,
}

const fn pair(
    name: &'static str,
    metric: Metric,
    run: fn(&Run<'_>) -> Result<Samples>,
    about: &'static str,
) -> Test {
    Test { name, about, metric, takes_any_ranks: false, run }
}

const fn any_ranks(
    name: &'static str,
    metric: Metric,
    run: fn(&Run<'_>) -> Result<Samples>,
    about: &'static str,
) -> Test {
    Test { takes_any_ranks: true, ..pair(name, metric, run, about) }
}

use Metric::{Bandwidth, Hidden, Latency, Rate};

#[rustfmt::skip]
static TESTS: &[Test] = &[
    pair("put_lat", Latency, transfers::put_lat, "Half a round trip of puts through match entries"),
    pair("c_put_lat", Latency, c_interface::put_lat, "put_lat through libportals.so.4"),
    pair("put_rate", Rate, transfers::put_stream, "A stream of puts"),
    pair("put_bw", Bandwidth, transfers::put_stream, "A stream of puts"),
    pair("get_lat", Latency, transfers::get_lat, "One get"),
    pair("trigger_lat", Latency, transfers::trigger_lat, "Half a round trip whose second put is triggered by the first"),
    pair("flush_lat", Latency, flush::flush_lat, "One flush of device memory: a read through the adapter's loopback"),

    any_ranks("barrier_lat", Latency, collectives::barrier_lat, "One barrier of all ranks"),
    any_ranks("allreduce_lat", Latency, collectives::allreduce_lat, "One sum of doubles over all ranks"),
    any_ranks("reduce_lat", Latency, collectives::reduce_lat, "One sum of doubles at each rank in turn"),
    any_ranks("scan_lat", Latency, collectives::scan_lat, "One running sum of doubles over all ranks"),
    any_ranks("broadcast_lat", Latency, collectives::broadcast_lat, "One broadcast from each rank in turn"),
    any_ranks("reduce_scatter_lat", Latency, collectives::reduce_scatter_lat, "One sum of doubles, of which each rank gets a block of --size"),
    any_ranks("allgather_lat", Latency, collectives::allgather_lat, "A block from each rank, to all"),
    any_ranks("gather_lat", Latency, collectives::gather_lat, "A block from each rank, to each in turn"),
    any_ranks("scatter_lat", Latency, collectives::scatter_lat, "A block to each rank, from each in turn"),
    any_ranks("alltoall_lat", Latency, collectives::alltoall_lat, "A block from every rank to every other"),

    pair("match_lat", Latency, matching::match_lat, "put_lat into use-once entries, behind --depth that never match"),
    pair("unexpected_lat", Latency, matching::unexpected_lat, "put_lat into use-once entries, behind --depth unexpected headers"),
    pair("entry_cost", Latency, matching::entry_cost, "Appending and unlinking one of --depth entries"),
    pair("trigger_cost", Latency, matching::trigger_cost, "Setting and firing one of --depth triggers"),

    pair("tag_lat", Latency, messages::tag_lat, "Half a round trip of tagged messages"),
    pair("tag_rate", Rate, messages::tag_stream, "Windows of tagged messages"),
    pair("tag_bw", Bandwidth, messages::tag_stream, "Windows of tagged messages"),
    pair("paged_bw", Bandwidth, messages::paged_stream, "tag_bw between buffers gathered from pages of 64 KiB"),
    pair("tag_depth", Latency, messages::tag_depth, "tag_lat behind --depth receives that never match"),
    pair("thread_rate", Rate, messages::thread_rate, "tag_rate from two threads of each rank, in total"),
    pair("self_rate", Rate, threads::self_rate, "Windows of tagged messages from a thread to itself"),
    pair("worker_rate", Rate, threads::worker_rate, "self_rate from two threads with a worker and a core each, in total"),
    any_ranks("tag_alltoall_lat", Latency, messages::alltoall_lat, "A tagged message from every rank to every other"),
    any_ranks("flood", Rate, messages::flood, "-n messages from all other ranks to one that is slow"),

    pair("overlap", Hidden, overlap::message, "The part of a message's transfer that needs no call"),
    any_ranks("allreduce_overlap", Hidden, overlap::allreduce, "The part of an allreduce that needs no call"),

    pair("write_lat", Latency, windows::write_lat, "Half a round trip of puts into windows, as ib_write_lat"),
    pair("read_lat", Latency, windows::read_lat, "One get from a window, as ib_read_lat"),
    pair("fadd_lat", Latency, windows::fadd_lat, "One fetch-add on a window, as ib_atomic_lat"),
    pair("write_bw", Bandwidth, windows::write_bw, "A stream of puts into a window"),
    pair("pscw_lat", Latency, windows::pscw_lat, "Post, start, put, complete and wait, on both ranks"),
    pair("fence_lat", Latency, windows::fence_lat, "A put and a fence, on both ranks"),
    pair("lock_lat", Latency, windows::lock_lat, "An exclusive lock, a put and the unlock"),
];

pub fn parser() -> impl TypedValueParser<Value = &'static Test> {
    PossibleValuesParser::new(TESTS.iter().map(|test| PossibleValue::new(test.name).help(test.about)))
        .map(|name| TESTS.iter().find(|test| test.name == name).expect("the parser knows only these names"))
}
