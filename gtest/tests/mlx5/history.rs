//! The memory of revoked keys, against a list.

use std::collections::VecDeque;

use proptest::prelude::*;
use uct::internals::mlx5::History;

#[test]
fn the_tag_of_a_revoked_key_is_the_last_to_return() {
    let mut history = History::<()>::new(0);
    history.revoke(0x0012_3401);
    let tags: Vec<_> = (0..256).map(|_| history.next_tag()).collect();
    assert_eq!(tags, (0..=255).filter(|&tag| tag != 1).chain([1]).collect::<Vec<u8>>());
}

proptest! {
    #![proptest_config(gtest::cases(200))]

    #[test]
    fn the_latest_keys_are_remembered_and_each_plug_comes_back(
        limit in 0..8usize,
        steps in prop::collection::vec((0..12u32, any::<bool>()), 0..60),
    ) {
        let (mut history, mut latest) = (History::new(limit), VecDeque::new());
        for (step, (key, is_plug)) in steps.into_iter().enumerate() {
            let known = latest.iter_mut().find(|(known, _)| *known == key);
            match (is_plug, known) {
                (true, Some((_, plug))) => {
                    prop_assert_eq!(history.plug(key, step), Option::replace(plug, step));
                }
                (true, None) => prop_assert_eq!(history.plug(key, step), Some(step)),
                (false, Some(_)) => prop_assert_eq!(history.revoke(key), None),
                (false, None) => {
                    latest.push_back((key, None));
                    let oldest = (latest.len() > limit).then(|| latest.pop_front()).flatten();
                    prop_assert_eq!(history.revoke(key), oldest.and_then(|(_, plug)| plug));
                }
            }
            for key in 0..12 {
                prop_assert_eq!(history.is_revoked(key), latest.iter().any(|entry| entry.0 == key));
            }
        }
    }
}
