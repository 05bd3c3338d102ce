//! Rendezvous by active messages. It works on every transport, and over shared memory it has
//! both processes copying at once.

use ucs::Status;
use ucs::slab::Key;

use crate::engine::{Active, FollowUp, Link, Operation, Outlet, Sent, State, Step, Violation};
use crate::wire::{Data, Pull};

pub(crate) fn pull(outlet: &mut Outlet<'_>, receive: &mut Operation) -> Result<Sent, Status> {
    let len = receive.wanted() as u64;
    // It is copied, and the answer is what the request waits for.
    let _ = outlet.send(Pull { sender: receive.remote, receiver: outlet.name, len }, &[])?;
    receive.step = Step::AwaitData;
    Ok(Sent::Question)
}

pub(crate) fn stream(
    outlet: &mut Outlet<'_>,
    send: &mut Operation,
    len: usize,
) -> Result<Sent, Status> {
    outlet.send_part(Data { receiver: send.remote }, send, len)
}

impl Link {
    /// Has `receive` pull its payload from the start, whatever it has read so far.
    pub(crate) fn fall_back_to_stream(&mut self, mut receive: Active) {
        (receive.step, receive.offset) = (Step::Pull, 0);
        self.replies.push(receive);
    }
}

impl State {
    pub(crate) fn on_pull(&mut self, key: Key, pull: Pull) -> Result<FollowUp, Violation> {
        let (name, send) = self.named(key, pull.sender)?;
        if !matches!(send.step, Step::AwaitReceiver { announced: true }) {
            return Err(Violation("pulls something that was not announced"));
        }
        if pull.len == 0 || pull.len > send.len as u64 {
            return Err(Violation("pulls a length that the message does not have"));
        }
        send.grant = None;
        (send.step, send.remote) = (Step::Stream { len: pull.len as usize }, pull.receiver);
        if let Some(send) = self.stop_waiting(name)
            && let Some(link) = self.links.get_mut(key)
        {
            link.streams.push(send);
        }
        Ok(FollowUp::Transmit)
    }

    /// The receive that `len` more streamed bytes are for.
    pub(crate) fn stream_target(
        &mut self,
        link: Key,
        header: Data,
        len: usize,
    ) -> Result<(Key, &mut Operation), Violation> {
        let (name, receive) = self.named(link, header.receiver)?;
        if matches!(receive.step, Step::AwaitData) && len <= receive.wanted() - receive.offset {
            Ok((name, receive))
        } else {
            Err(Violation("carries data that was not asked for"))
        }
    }

    pub(crate) fn on_data(
        &mut self,
        link: Key,
        header: Data,
        bytes: &[u8],
    ) -> Result<FollowUp, Violation> {
        let (name, receive) = self.stream_target(link, header, bytes.len())?;
        receive.data.unpack(receive.offset, bytes);
        Ok(self.advance_stream(name, bytes.len()))
    }

    /// The next `len` bytes of the receive called `name` are in place.
    pub(crate) fn advance_stream(&mut self, name: Key, len: usize) -> FollowUp {
        if let Some(waiting) = self.waiting.get_mut(name) {
            waiting.request.offset += len;
            if waiting.request.offset == waiting.request.wanted()
                && let Some(receive) = self.stop_waiting(name)
            {
                self.finished.succeed(receive);
                return FollowUp::Transmit;
            }
        }
        FollowUp::Nothing
    }
}
