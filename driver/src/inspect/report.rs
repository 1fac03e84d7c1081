//! A node's account of itself: short lists, each item a sentence for people and fields for programs.

use std::collections::BTreeMap;
use std::fmt;

use miniserde::Serialize;

/// The most characters in a sentence. With the lists' cap, it keeps a report within one socket buffer.
const LONGEST_TEXT: usize = 400;

/// The lists of a report, in the order in which they are shown.
#[derive(Clone, Copy)]
pub(crate) enum Section {
    Waits,
    Hints,
    Receives,
    Unexpected,
    Transfers,
    Collectives,
    Windows,
    Channels,
    Counters,
    EventQueues,
    Portals,
    Shares,
    Peers,
}

/// Each section's JSON field, and what its items are called.
const SECTIONS: [(&str, &str); Section::Peers as usize + 1] = [
    ("waits", "waiting threads"),
    ("hints", "hints"),
    ("receives", "posted receives"),
    ("unexpected", "unexpected messages"),
    ("transfers", "unfinished transfers"),
    ("collectives", "collectives"),
    ("windows", "windows"),
    ("channels", "NCCL channels"),
    ("counters", "counters"),
    ("event_queues", "event queues"),
    ("portals", "portals"),
    ("shares", "shares of overflow space in use"),
    ("peers", "peers"),
];

/// A sentence, and the same facts as fields.
#[derive(Default)]
pub(crate) struct Item {
    text: String,
    fields: BTreeMap<&'static str, Box<dyn Serialize>>,
}

impl Item {
    /// Peers and programs choose some of the words, so a terminal is shown no control character.
    pub(crate) fn new(text: impl fmt::Display) -> Self {
        let text: String =
            text.to_string().chars().filter(|it| !it.is_control()).take(LONGEST_TEXT).collect();
        Self { text: text.clone(), fields: BTreeMap::new() }.with("text", text)
    }

    pub(crate) fn with(mut self, field: &'static str, value: impl Serialize + 'static) -> Self {
        self.fields.insert(field, Box::new(value));
        self
    }
}

impl Serialize for Item {
    fn begin(&self) -> miniserde::ser::Fragment<'_> {
        self.fields.begin()
    }
}

/// The first few of so many items.
#[derive(Default, Serialize)]
pub(crate) struct List {
    pub count: usize,
    pub items: Vec<Item>,
}

pub(crate) struct Report {
    /// Whose it is.
    pub process: Item,
    pub totals: Item,
    /// The rank and size of the job, and its recoveries, which only some layer knows.
    pub place: Option<(u32, u32)>,
    pub recoveries: u64,
    lists: [List; SECTIONS.len()],
    listed: usize,
}

impl Report {
    /// A report that keeps the first `listed` items of each list, and counts the rest.
    pub(crate) fn new(listed: usize) -> Self {
        let (process, totals, lists) = Default::default();
        Self { process, totals, place: None, recoveries: 0, lists, listed }
    }

    /// Counts an item, and makes it only if it will be shown.
    pub(crate) fn add(&mut self, section: Section, item: impl FnOnce() -> Item) {
        let list = &mut self.lists[section as usize];
        list.count += 1;
        if list.items.len() < self.listed {
            list.items.push(item());
        }
    }

    /// A list's sentences, and then how many more it has.
    pub(crate) fn lines(&self, section: Section) -> impl Iterator<Item = String> {
        self.lines_at(section as usize)
    }

    fn lines_at(&self, index: usize) -> impl Iterator<Item = String> {
        let List { count, items } = &self.lists[index];
        let more = Some(count - items.len()).filter(|&more| more > 0);
        let more = more.map(|more| format!("and {more} more {}", SECTIONS[index].1));
        items.iter().map(|item| item.text.clone()).chain(more)
    }

    /// One line of JSON.
    pub(crate) fn to_json(&self) -> String {
        let mut fields: BTreeMap<&str, &dyn Serialize> = BTreeMap::new();
        for (&field, value) in &self.process.fields {
            fields.insert(field, value);
        }
        fields.insert("totals", &self.totals);
        for (&(field, _), list) in SECTIONS.iter().zip(&self.lists) {
            fields.insert(field, list);
        }
        miniserde::json::to_string(&fields)
    }
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{}", self.process)?;
        if self.lists[Section::Waits as usize].count == 0 {
            writeln!(formatter, "  no thread is waiting in Portcullis")?;
        }
        for (index, (_, title)) in SECTIONS.iter().enumerate().filter(|&(it, _)| self.lists[it].count > 0) {
            writeln!(formatter, "  {title}:")?;
            self.lines_at(index).try_for_each(|line| writeln!(formatter, "    {line}"))?;
        }
        writeln!(formatter, "  {}", self.totals)
    }
}

/// Names some ranks in a sentence.
pub(crate) fn ranks(ranks: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut ranks = ranks.into_iter();
    let first: Vec<_> = ranks.by_ref().take(super::LISTED_UNASKED).map(|rank| rank.to_string()).collect();
    match (first.len(), ranks.count()) {
        (1, _) => format!("rank {}", first[0]),
        (_, 0) => format!("ranks {}", first.join(", ")),
        (_, more) => format!("ranks {} and {more} more", first.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut_short_and_counted() {
        let mut report = Report::new(2);
        (0..5).for_each(|number| report.add(Section::Peers, || Item::new(format_args!("\x1bpeer {number}"))));
        assert!(report.lines(Section::Peers).eq(["peer 0", "peer 1", "and 3 more peers"]));
        let list = r#""peers":{"count":5,"items":[{"text":"peer 0"},{"text":"peer 1"}]}"#;
        assert!(report.to_json().contains(list), "{}", report.to_json());
    }
}
