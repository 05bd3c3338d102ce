//! The cost envelope, the interval map and the containers.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ucs::cost::{Candidate, Cost, lower_envelope};
use ucs::interval::IntervalMap;
use ucs::list::{Links, List};
use ucs::pool::Pool;
use ucs::slab::{Key, Slab};
use ucs::time::Pacer;

fn candidates() -> impl Strategy<Value = Vec<Candidate<usize>>> {
    let end = prop_oneof![0..600usize, Just(usize::MAX)];
    vec((0..300usize, end, 0..400u32, 0..40u32), 0..6).prop_map(|lines| {
        let candidate =
            |(choice, (start, end, fixed, slope)): (usize, (usize, usize, u32, u32))| Candidate {
                choice,
                sizes: start..=end,
                cost: Cost { fixed: fixed.into(), per_byte: f64::from(slope) / 8.0 },
            };
        lines.into_iter().enumerate().map(candidate).collect()
    })
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

#[test]
fn streaming_stores_copy_every_length_at_every_alignment() {
    let source = gtest::payload(1, 500);
    for (start, len) in (0..70).flat_map(|start| (0..300).map(move |len| (start, len))) {
        let (mut room, from) = (vec![0; 400], &source[start / 2..][..len]);
        ucs::copy::Stores::Streaming.copy(from, &mut room[start..][..len]);
        assert_eq!(room, [&vec![0; start], from, &vec![0; 400 - start - len]].concat());
    }
}

proptest! {
    #![proptest_config(gtest::cases(512))]

    #[test]
    fn the_envelope_is_as_cheap_as_brute_force(candidates in candidates()) {
        let envelope = lower_envelope(&candidates);
        prop_assert!(envelope.windows(2).all(|pair| pair[0].0.end() < pair[1].0.start()));
        for size in (0..3500).chain([1 << 20, 1 << 40]) {
            let possible = candidates.iter().filter(|candidate| candidate.sizes.contains(&size));
            let least = possible.map(|candidate| candidate.cost.at(size)).reduce(f64::min);
            let chosen = envelope.iter().find(|(sizes, _)| sizes.contains(&size)).map(|&(_, i)| &candidates[i]);
            prop_assert!(chosen.is_none_or(|chosen| chosen.sizes.contains(&size)));
            prop_assert_eq!(chosen.map(|chosen| chosen.cost.at(size)), least, "at {}", size);
        }
    }

    #[test]
    fn the_interval_map_agrees_with_a_list(steps in vec((any::<bool>(), 0..60usize, 0..12usize), 0..80)) {
        let (mut map, mut model) = (IntervalMap::default(), Vec::<(Range<usize>, usize)>::new());
        for (value, (insert, start, len)) in steps.into_iter().enumerate() {
            let range = start..start + len;
            let mut hits: Vec<_> = model.iter().filter(|(known, _)| overlaps(known, &range)).cloned().collect();
            hits.sort_by_key(|(known, _)| std::cmp::Reverse(known.start));
            prop_assert_eq!(map.overlapping(range.clone()).map(|(r, &v)| (r, v)).collect::<Vec<_>>(), &hits[..]);
            let holder = hits.iter().find(|(known, _)| known.start <= start && range.end <= known.end);
            prop_assert_eq!(map.containing(range.clone()).map(|(r, &v)| (r, v)), holder.cloned());
            if insert {
                let fits = hits.is_empty() && len > 0;
                prop_assert_eq!(map.insert(range.clone(), value).is_ok(), fits);
                model.extend(fits.then_some((range, value)));
            } else {
                let place = model.iter().position(|(known, _)| known.start == start);
                prop_assert_eq!(map.remove(start), place.map(|place| model.swap_remove(place).1));
            }
        }
    }

    #[test]
    fn a_slab_key_misses_once_its_entry_is_gone(steps in vec(any::<Option<Index>>(), 0..100)) {
        let (mut slab, mut issued) = (Slab::default(), Vec::<(Key, Option<usize>)>::new());
        for step in steps {
            match step.filter(|_| !issued.is_empty()) {
                Some(index) => {
                    let (key, value) = index.get_mut(&mut issued);
                    prop_assert_eq!(slab.remove(*key), value.take());
                }
                None => {
                    let (foretold, value) = (slab.next_key(), issued.len());
                    prop_assert_eq!(slab.insert(value), foretold);
                    issued.push((foretold, Some(value)));
                }
            }
            for (key, value) in &issued {
                prop_assert_eq!(slab.get(Key::from_bits(key.to_bits()).unwrap()), value.as_ref());
            }
            prop_assert_eq!(slab.len(), issued.iter().filter(|(_, value)| value.is_some()).count());
            prop_assert_eq!(slab.iter().count(), slab.len());
        }
    }

    #[test]
    fn a_list_keeps_its_order_through_removals(toggles in vec(0..12u32, 0..100)) {
        let (mut items, mut list, mut model) = ([Links::default(); 12], List::default(), Vec::new());
        for index in toggles {
            if let Some(place) = model.iter().position(|&known| known == index) {
                model.remove(place);
                list.remove(&mut items, index, |links| links);
            } else {
                model.push(index);
                list.push(&mut items, index, |links| links);
            }
            let walked = std::iter::successors(list.first(), |&index| items[index as usize].next());
            prop_assert_eq!(walked.take(13).collect::<Vec<_>>(), &model[..]);
        }
    }
}

#[test]
fn a_short_copy_writes_exactly_its_length() {
    for len in 0..200 {
        let (source, mut destination) = (gtest::payload(1, len), vec![0xee; len + 16]);
        ucs::copy::slice(&source, &mut destination[8..8 + len]);
        assert_eq!(destination, [&[0xee; 8][..], &source, &[0xee; 8]].concat());
    }
}

#[test]
#[allow(unsafe_code)]
fn pool_slots_are_aligned_and_apart_and_reused_last_first() {
    let pool = Pool::new(100);
    let slots: Vec<_> = (0..1000).map(|_| pool.take()).collect();
    let lines: HashSet<_> =
        slots.iter().flat_map(|slot| [0, 64].map(|at| slot.addr().get() + at)).collect();
    assert!(lines.len() == 2000 && lines.iter().all(|line| line % 64 == 0));
    // SAFETY: each was taken from this pool, and is put back once.
    slots.iter().for_each(|&slot| unsafe { pool.put_back(slot) });
    let again = pool.take();
    assert_eq!(again, slots[999]);
    // SAFETY: as above.
    unsafe { pool.put_back(again) };
}

#[test]
fn the_pacer_does_not_starve_a_caller_that_stops_spinning() {
    let mut pacer = Pacer::default();
    (0..100_000).for_each(|_| _ = pacer.tick());
    pacer.note_work(1);
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(25));
        assert!(pacer.tick().is_some());
    }
}
