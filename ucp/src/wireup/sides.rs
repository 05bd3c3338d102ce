//! The side links of a main link: opening them when they are needed, and doing without them.

use std::time::Duration;

use ucs::slab::Key;
use ucs::{Error, Result, Status, error, log};

use crate::engine::{Engine, Link, Release, Step, Timer};

/// When a peer exits, its rails may be seen to end before its last acknowledgement is read.
const GRACE_FOR_STRIPES: Duration = Duration::from_secs(1);

impl Engine {
    /// The link of a lane, which is connected now if need be. If that fails, the lane is dead.
    pub(crate) fn lane_link(&mut self, key: Key, index: usize) -> Result<Key> {
        if index == 0 {
            return Ok(key);
        }
        let link = self.state.links.get(key).ok_or(Status::NotConnected)?;
        let (lane, peer) =
            self.lane(key, index).zip(link.peer.as_ref()).ok_or(Status::NotConnected)?;
        if let Some(side) = lane.link {
            return Ok(side);
        }
        let (path, card) = (lane.path, peer.card.clone());
        let dialed = if lane.is_dead || path.is_network && link.release == Release::Sent {
            Err(error!(NotConnected, "that lane is no longer used"))
        } else {
            self.dial(&path, &card, true)
        };
        if let Some(side) = dialed.as_ref().ok().and_then(|&side| self.state.links.get_mut(side)) {
            side.owner = Some(key);
        }
        let lanes = self.state.links.get_mut(key).and_then(|link| link.lanes.as_deref_mut());
        let lane = &mut lanes.ok_or(Status::NotConnected)?.all[index];
        lane.link = dialed.as_ref().ok().copied();
        if let Err(why) = &dialed {
            self.drop_lane(key, index, why);
        }
        dialed
    }

    /// Connects a link's rails, so that they are ready for its first long message.
    pub(crate) fn open_rails(&mut self, key: Key) {
        while let Some(lanes) = self.state.links.get(key).and_then(|link| link.lanes.as_deref())
            && let Some(&rail) =
                lanes.rails.iter().find(|&&rail| rail != 0 && lanes.all[rail].link.is_none())
        {
            // A rail that fails is replaced in the list.
            let _ = self.lane_link(key, rail);
        }
    }

    fn drop_lane(&mut self, key: Key, index: usize, why: &Error) {
        let link = self.state.links.get_mut(key);
        let Some(lanes) = link.and_then(|link| link.lanes.as_deref_mut()) else { return };
        let lane = &mut lanes.all[index];
        lane.reads = false;
        if !std::mem::replace(&mut lane.is_dead, true) {
            log!(
                Diag,
                "no longer using {} for a peer: {why}",
                self.interfaces[lane.path.interface].device()
            );
            self.choose_link_rails(key);
        }
    }

    fn lane_of_side(&self, owner: Key, side: Key) -> Option<usize> {
        self.state
            .links
            .get(owner)?
            .lanes
            .as_ref()?
            .all
            .iter()
            .position(|lane| lane.link == Some(side))
    }

    /// Starts nothing more on a side link that the system no longer lets us use.
    pub(crate) fn abandon_lane(&mut self, owner: Key, side: Key) {
        if let Some(index) = self.lane_of_side(owner, side) {
            self.drop_lane(owner, index, &Status::Unreachable.into());
        }
    }

    pub(crate) fn on_side_ended(&mut self, owner: Key, key: Key, side: &Link, error: &Error) {
        let Some(index) = self.lane_of_side(owner, key) else { return };
        let Some(Link { lanes: Some(lanes), order, holders, .. }) = self.state.links.get_mut(owner)
        else {
            return;
        };
        lanes.all[index].link = None;
        let (is_rail, is_held) = (lanes.rails.contains(&index), *holders > 0);
        if lanes.rma.contains(&index) && order.has_unflushed_aside() {
            order.fault.get_or_insert(error.clone());
        }
        if is_rail && side.proven {
            let stripes = self.state.waiting.iter().filter(|(_, waiting)| {
                waiting.link == Some(owner) && matches!(waiting.request.step, Step::Striped { .. })
            });
            stripes.for_each(|(name, _)| {
                self.timers.set(GRACE_FOR_STRIPES, Timer::Stripes(name, error.clone()))
            });
        }
        // A lane for remote access that has worked is connected again: a bad key can break it.
        if is_rail || !side.proven {
            self.drop_lane(owner, index, error);
        }
        if is_rail && is_held && !side.proven {
            self.open_rails(owner);
        }
    }

    /// Lets go of the side links of a link that has been released.
    pub(crate) fn give_up_sides(&mut self, key: Key) {
        let lanes = self.state.links.get_mut(key).and_then(|link| link.lanes.as_deref_mut());
        let lanes =
            lanes.into_iter().flat_map(|lanes| &mut lanes.all).filter(|lane| lane.path.is_network);
        for side in lanes.filter_map(|lane| lane.link.take()).collect::<Vec<_>>() {
            self.release_link(side);
        }
    }
}
