//! Both lists against the plain model: a vector, scanned from the front.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::portals::entry::Stage;
use crate::portals::state::State;
use crate::portals::table::{Id, Table, Tag};
use crate::portals::{InterfaceKind, Limits, MatchEntry, PortalOptions};

#[derive(Clone, Debug)]
enum Step {
    Add(Pattern),
    /// Searches, turning down the objects whose contexts are multiples of the number, and perhaps removes the find.
    Find(Pattern, u32, bool),
    Remove(prop::sample::Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    // More masks than there are indexes, and mostly exact ones, so that lists grow long.
    let masks = prop::sample::select(vec![u64::MAX, u64::MAX, u64::MAX, u64::MAX, 0x3f, 0x3e, 0x1f, 0x0f]);
    let pattern =
        (0..64_u64, 0..3_u64, masks, prop::bool::weighted(0.8)).prop_map(|(bits, source, mask, exact)| {
            Pattern::new(Key { bits, source }, Key { bits: mask, source: if exact { u64::MAX } else { 0 } })
        });
    let step = prop_oneof![
        5 => pattern.clone().prop_map(Step::Add),
        5 => (pattern, 2..20_u32, any::<bool>()).prop_map(|(pattern, refused, remove)| Step::Find(pattern, refused, remove)),
        1 => any::<prop::sample::Index>().prop_map(Step::Remove),
    ];
    prop::collection::vec(step, 0..600)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_operation_matches_the_oldest_entry(steps in steps()) {
        let mut state = State::new(crate::active::HandlerId(0), InterfaceKind::MatchingLogical, Limits::default());
        let portal = state.open_portal(None, None, PortalOptions::empty()).unwrap();
        let (mut list, mut model) = (MatchList::default(), Vec::<(Id, Pattern, u64)>::new());
        for (context, step) in (0..).zip(steps) {
            let doomed = match step {
                Step::Add(pattern) => {
                    let id = state.enrol(portal, MatchEntry::default().context(context), Stage::Linked).unwrap();
                    state.entries[id].place = Place::new(pattern);
                    list.push(&mut state.entries, id);
                    model.push((id, pattern, context));
                    None
                }
                Step::Find(Pattern { value: key, .. }, refused, remove) => {
                    let accept = |context: u64| !context.is_multiple_of(refused.into());
                    let expected = model.iter().position(|(_, pattern, context)| pattern.matches(key) && accept(*context));
                    let found = list.find(&mut state.entries, key, |entry| accept(entry.context));
                    prop_assert_eq!(found, expected.map(|position| model[position].0));
                    expected.filter(|_| remove)
                }
                Step::Remove(index) => (!model.is_empty()).then(|| index.index(model.len())),
            };
            doomed.into_iter().for_each(|position| list.remove(&mut state.entries, model.remove(position).0));
            prop_assert_eq!(list.len(), model.len());
        }
    }

    #[test]
    fn an_entry_matches_the_oldest_header(steps in steps()) {
        let (mut headers, mut list) = (Table::new(Tag::Internal, 0), UnexpectedList::default());
        let mut model = Vec::<(Id, Key, u64)>::new();
        for (context, step) in (0..).zip(steps) {
            let doomed = match step {
                Step::Add(Pattern { value: key, .. }) => {
                    let id = headers.insert(Unexpected::new(key, context));
                    list.push(&mut headers, id);
                    model.push((id, key, context));
                    None
                }
                Step::Find(pattern, refused, remove) => {
                    let accept = |context: u64| !context.is_multiple_of(refused.into());
                    let expected = model.iter().position(|&(_, key, context)| pattern.matches(key) && accept(context));
                    let found = list.find(&mut headers, pattern, |header| accept(header.value));
                    prop_assert_eq!(found, expected.map(|position| model[position].0));
                    expected.filter(|_| remove)
                }
                Step::Remove(index) => (!model.is_empty()).then(|| index.index(model.len())),
            };
            doomed.into_iter().for_each(|position| list.remove(&mut headers, model.remove(position).0));
            prop_assert!(list.iter(&headers).map(|(id, _)| id).eq(model.iter().map(|&(id, ..)| id)));
        }
    }
}
