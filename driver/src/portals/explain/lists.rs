//! Posted receives beside unexpected messages, and the pairs of them that nearly match.

use crate::inspect::{Item, Report, Section};
use crate::portals::entry::{Listed, Stage};
use crate::portals::matching::{Key, Pattern};
use crate::portals::state::{Portals, State};
use crate::portals::{Address, EntryOptions, Failure, List, Portal, Source};
use crate::{ProcessId, Rank};

/// How many of the oldest receives are held against how many of the oldest messages.
const COMPARED_RECEIVES: usize = 256;
const COMPARED_MESSAGES: usize = 1024;

/// Where a message layer keeps its fields in the match bits.
pub(crate) struct Dialect {
    /// The value of the JSON field `layer`.
    pub layer: &'static str,
    /// What it calls a receive.
    pub receive: &'static str,
    pub context: u64,
    /// 0 if the source is the initiator's rank.
    pub source: u64,
    /// The low bits, which are signed.
    pub tag: u64,
}

/// Open MPI's `mtl`. Its source is a rank in the communicator, and its collectives have negative tags.
const OPEN_MPI: Dialect = Dialect {
    layer: "mpi",
    receive: "an MPI receive",
    context: 0xfff << 48,
    source: 0xfff << 24,
    tag: 0xff_ffff,
};

/// It is known by its portal, and by the overflow entry there that takes the headers of long messages.
const OPEN_MPI_PORTAL: Portal = Portal(12);
const OPEN_MPI_LONG: Pattern =
    Pattern { value: Key { bits: 2 << 60, source: 0 }, mask: Key { bits: 0xf << 60, source: 0 } };

impl Dialect {
    /// The tag, source and context that a pattern names. `None` is a wildcard.
    fn fields(&self, Pattern { value, mask }: Pattern) -> [Option<i64>; 3] {
        let field =
            |bits: u64| (mask.bits & bits == bits).then(|| (value.bits & bits) >> bits.trailing_zeros());
        let spare = self.tag.leading_zeros();
        let tag = field(self.tag).map(|tag| (tag << spare).cast_signed() >> spare);
        let source =
            if self.source == 0 { (mask.source != 0).then_some(value.source) } else { field(self.source) };
        [tag, source.map(u64::cast_signed), field(self.context).map(u64::cast_signed)]
    }
}

/// How the lists of one portal are read.
#[derive(Clone, Copy)]
struct Reading<'a> {
    state: &'a State,
    portal: Portal,
    dialect: Option<&'a Dialect>,
}

fn exactly(key: Key) -> Pattern {
    Pattern::new(key, Key { bits: u64::MAX, source: u64::MAX })
}

impl Reading<'_> {
    fn source(self, Pattern { value, mask }: Pattern) -> Source {
        let id = ProcessId::from_bits(value.source);
        match mask.source {
            0 => Source::Any,
            _ if self.state.kind.is_logical() => Source::Rank(Rank(value.source as u32)),
            u64::MAX => Source::Process(id),
            host if host >> 32 != 0 => Source::Host(id.host),
            _ => Source::Port(id.port),
        }
    }

    /// Says "from … with …".
    fn words(self, pattern: Pattern) -> String {
        if let Some([tag, source, context]) = self.dialect.map(|dialect| dialect.fields(pattern)) {
            let name =
                |noun, value: Option<i64>| value.map_or(format!("any {noun}"), |it| format!("{noun} {it}"));
            return format!(
                "from {} with {} in {}",
                name("rank", source),
                name("tag", tag),
                name("context", context)
            );
        }
        let source = match self.source(pattern) {
            Source::Any => "anyone".into(),
            Source::Rank(rank) => Address::Rank(rank).to_string(),
            Source::Process(id) => id.to_string(),
            Source::Host(host) => format!("host {host}"),
            Source::Port(port) => format!("port {port}"),
        };
        let bits = match (pattern.value.bits, !pattern.mask.bits) {
            (_, u64::MAX) => "any match bits".into(),
            (bits, 0) => format!("match bits {bits:#x}"),
            (bits, ignored) => format!("match bits {bits:#x}, ignoring {ignored:#x},"),
        };
        format!("from {source} with {bits} on portal {}", self.portal)
    }

    fn item(self, text: String, pattern: Pattern, bytes: u64) -> Item {
        let item = Item::new(text).with("bytes", bytes);
        if let Some(dialect) = self.dialect {
            let [tag, source, context] = dialect.fields(pattern);
            return item
                .with("layer", dialect.layer)
                .with("tag", tag)
                .with("source", source)
                .with("context", context);
        }
        let item = item.with("layer", "portals").with("portal", self.portal.0);
        let item = match self.source(pattern) {
            Source::Any => item.with("source", None::<u32>),
            Source::Rank(rank) => item.with("source", rank.0),
            Source::Process(id) => item.with("source", id.to_string()),
            Source::Host(host) => item.with("source", format!("{host}:*")),
            Source::Port(port) => item.with("source", format!("*:{port}")),
        };
        // Not every reader of JSON keeps all 64 bits of a number.
        let [bits, ignored] = [pattern.value.bits, !pattern.mask.bits].map(|bits| format!("{bits:#x}"));
        item.with("match_bits", bits).with("ignore_bits", ignored)
    }

    fn receive(self, entry: &Listed) -> Item {
        let (pattern, bytes) = (entry.place.pattern, entry.buffer.len());
        let (name, verb) = match self.dialect {
            Some(dialect) => (dialect.receive, "waits for a message"),
            None if entry.options.contains(EntryOptions::USE_ONCE) => ("an entry", "waits for an operation"),
            None => ("a lasting entry", "takes operations"),
        };
        self.item(format!("{name} of {bytes} bytes {verb} {}", self.words(pattern)), pattern, bytes as u64)
    }

    fn message(self, key: Key, bytes: u64) -> Item {
        let pattern = exactly(key);
        self.item(format!("{bytes} bytes {} are unreceived", self.words(pattern)), pattern, bytes)
    }

    /// The one thing that keeps an entry from matching a key, if it is only one. The likelier a
    /// mistake, the lower its number.
    fn difference(self, entry: &Listed, key: Key) -> Option<(usize, &'static str)> {
        let Pattern { value, mask } = entry.place.pattern;
        let (bits, source) =
            ((key.bits ^ value.bits) & mask.bits, (key.source ^ value.source) & mask.source != 0);
        let differences = match self.dialect {
            Some(dialect) => [
                (bits & dialect.tag != 0, "the tag differs"),
                (bits & dialect.source != 0 || source, "the source differs"),
                (bits & dialect.context != 0, "the context differs"),
            ],
            None => [
                (bits == 0 && !source, "the entry has too little room, and does not truncate"),
                (bits != 0, "the match bits differ"),
                (source, "the source differs"),
            ],
        };
        let mut found = differences.into_iter().enumerate().filter(|(_, (differs, _))| *differs);
        found.next().filter(|_| found.next().is_none()).map(|(number, (_, words))| (number, words))
    }

    /// The message that comes nearest to an entry, if one comes near.
    fn near_miss(self, entry: &Listed, keys: impl Iterator<Item = Key>) -> Option<impl FnOnce() -> Item> {
        let pattern = entry.place.pattern;
        let distance = |key: Key| ((key.bits ^ pattern.value.bits) & pattern.mask.bits).count_ones();
        let misses = keys.filter_map(|key| Some((self.difference(entry, key)?, key)));
        let ((_, difference), key) = misses.min_by_key(|&((number, _), key)| (number, distance(key)))?;
        Some(move || {
            let name = self.dialect.map_or("an entry", |dialect| dialect.receive);
            let (wanted, come) = (self.words(pattern), self.words(exactly(key)));
            Item::new(format_args!(
                "only {difference}: {name} wants a message {wanted}, and one has come {come}"
            ))
        })
    }

    fn explain(self, entries: &[&Listed], headers: &[(Key, u64)], report: &mut Report) {
        let refused = self.state.last_refused.filter(|event| event.portal == self.portal);
        let refused = refused.filter(|event| event.failure == Some(Failure::Dropped));
        let dropped = refused.map(|event| Key { bits: event.match_bits, source: event.peer.to_bits() });
        for entry in entries.iter().take(COMPARED_RECEIVES) {
            let keys = headers.iter().take(COMPARED_MESSAGES).map(|&(key, _)| key);
            let keys = keys.chain(dropped.filter(|&key| !entry.place.pattern.matches(key)));
            self.near_miss(entry, keys).into_iter().for_each(|hint| report.add(Section::Hints, hint));
        }
        entries.iter().for_each(|entry| report.add(Section::Receives, || self.receive(entry)));
        headers.iter().for_each(|&(key, bytes)| report.add(Section::Unexpected, || self.message(key, bytes)));
    }
}

impl State {
    /// The entries of the priority lists, by portal and then oldest first.
    fn receives(&self) -> Vec<&Listed> {
        let ids = self.entries.select(|entry| entry.stage == Stage::Linked && entry.list == List::Priority);
        let mut entries: Vec<_> = ids.into_iter().map(|id| &self.entries[id]).collect();
        entries.sort_by_key(|entry| entry.portal);
        entries
    }

    /// Explains the lists of a public interface. MPI's come first, as the ones that users know.
    pub(super) fn explain_lists(&self, report: &mut Report) {
        let is_mark =
            |entry: &Listed| entry.portal == OPEN_MPI_PORTAL && entry.place.pattern == OPEN_MPI_LONG;
        let mpi = self.entries.iter().any(|(_, entry)| is_mark(entry)).then_some(OPEN_MPI_PORTAL);
        let others = (0..self.portals.len()).map(|index| Portal(index as u16)).filter(|&it| Some(it) != mpi);
        let entries = self.receives();
        for portal in mpi.into_iter().chain(others) {
            let dialect = (Some(portal) == mpi).then_some(&OPEN_MPI);
            let lists = self.portals[usize::from(portal.0)].iter().map(|open| &open.unexpected);
            let headers = lists.flat_map(|list| list.iter(&self.unexpected));
            let headers = Vec::from_iter(headers.map(|(_, it)| (it.key, it.value.event.requested as u64)));
            Reading { state: self, portal, dialect }.explain(on_portal(&entries, portal), &headers, report);
        }
    }
}

fn on_portal<'a, 'b>(entries: &'a [&'b Listed], portal: Portal) -> &'a [&'b Listed] {
    &entries
        [entries.partition_point(|it| it.portal < portal)..entries.partition_point(|it| it.portal <= portal)]
}

impl Portals<'_> {
    /// Explains the lists of one portal of a service.
    pub(crate) fn explain_lists(
        &self,
        portal: Portal,
        dialect: &Dialect,
        headers: &[(Key, u64)],
        report: &mut Report,
    ) {
        let reading = Reading { state: self.state, portal, dialect: Some(dialect) };
        reading.explain(on_portal(&self.state.receives(), portal), headers, report);
    }
}
