//! The UCT active-message tests.

use ucp::Config;
use ucs::{Result, error};
use uct::{Event, IoVec, LocalKey, Segments};

use crate::lane::{Lane, Sink, segments};
use crate::meter::Figures;
use crate::params::{Layout, Params};
use crate::pattern::{Pattern, check_equal, heap_buffer};
use crate::peer::{Peer, Role};
use crate::run::{Exchange, Run};

const DATA: u8 = 0;
/// Carries how many messages its sender has received.
const CREDIT: u8 = 1;

struct Mailbox<'a> {
    params: &'a Params,
    received: u64,
    credited: u64,
    source: Vec<u8>,
}

impl Sink for Mailbox<'_> {
    #[inline]
    fn take(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Message { id: DATA, data, .. } => {
                self.received += 1;
                if self.params.verify {
                    check_equal("a message's length", data.len() as u64, self.source.len() as u64)?;
                    Pattern::new(self.params.seed, self.received).check(0, data)?;
                }
            }
            Event::Message { data, .. } => {
                self.credited = data.first_chunk().copied().map_or(0, u64::from_le_bytes);
            }
            _ => {}
        }
        Ok(())
    }
}

struct Am<'a> {
    params: &'a Params,
    lane: Lane<Mailbox<'a>>,
    has_flow_control: bool,
    last_credit: u64,
    payload: Vec<IoVec>,
    keys: Vec<LocalKey>,
}

impl Am<'_> {
    fn give_credit(&mut self, peer: &mut Peer<'_>, count: u64) -> Result<()> {
        self.last_credit = count;
        self.lane
            .start(peer, |interface, endpoint, _| interface.am_short(endpoint, CREDIT, count, &[]))
            .map(drop)
    }
}

impl Exchange for Am<'_> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let params = self.params;
        if self.has_flow_control {
            self.lane
                .wait(peer, |lane| number.saturating_sub(lane.sink.credited) <= params.window)?;
        }
        let is_zcopy = params.send_layout == Layout::Zcopy;
        self.lane
            .wait_below(peer, if params.verify && is_zcopy { 1 } else { params.outstanding })?;
        if params.verify {
            Pattern::new(params.seed, number).fill(0, &mut self.lane.sink.source);
            self.payload = segments(params, self.lane.sink.source[..].into(), params.header);
        }
        let started = self.lane.start(peer, |interface, endpoint, Mailbox { source, .. }| {
            match (params.send_layout, source.split_first_chunk()) {
                (Layout::Short, Some((header, payload))) => {
                    interface.am_short(endpoint, DATA, u64::from_le_bytes(*header), payload)
                }
                // SAFETY: the source outlives the interface, and changes only with none pending.
                #[allow(unsafe_code)]
                (Layout::Zcopy, _) => unsafe {
                    let payload = Segments::registered(&self.payload, &self.keys);
                    interface.am_zcopy(endpoint, DATA, &source[..params.header], payload)
                },
                (Layout::Shortiov, _) => {
                    interface.am_bcopy(endpoint, DATA, source.len(), |frame| {
                        params.sizes.iter().fold(0, |start, size| {
                            frame[start..start + size]
                                .copy_from_slice(&source[start..start + size]);
                            start + size
                        })
                    })
                }
                _ => interface.am_bcopy(endpoint, DATA, source.len(), |frame| {
                    frame.copy_from_slice(source);
                    frame.len()
                }),
            }
        });
        started.map(drop)
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, last: u64) -> Result<()> {
        self.lane.wait(peer, |lane| lane.sink.received >= number)?;
        let is_due = number - self.last_credit >= self.params.window / 2 || number == last;
        if self.has_flow_control && is_due { self.give_credit(peer, number) } else { Ok(()) }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, last: u64) -> Result<()> {
        self.lane.flush(peer)?;
        if self.has_flow_control && peer.role == Role::Client {
            self.lane.wait(peer, |lane| lane.sink.credited == last)?;
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<usize> {
        self.lane.progress()
    }
}

pub(crate) fn run(run: &mut Run<'_>, config: &Config) -> Result<Figures> {
    let params = run.params;
    let mailbox = Mailbox { params, received: 0, credited: 0, source: Vec::new() };
    let mut lane = Lane::connect(params, &mut run.peer, config, mailbox)?;
    let capabilities = lane.interface.capabilities();
    let header = if params.send_layout == Layout::Zcopy { params.header } else { 0 };
    lane.check_limits(params, capabilities.am, params.size() - header)?;
    if header > capabilities.max_header {
        return Err(error!(ExceedsLimit, "-H is over the transport's {}", capabilities.max_header));
    }
    lane.sink.source = heap_buffer(params.size(), params.seed)?;
    let keys = lane.register(params, |mailbox| &mut mailbox.source)?;
    let payload = segments(params, lane.sink.source[..].into(), header);
    let has_flow_control = !params.test.is_ping_pong() && run.peer.role != Role::Both;
    run.measure(&mut Am { params, lane, has_flow_control, last_credit: 0, payload, keys })
}
