//! The kinds of failure, numbered as in UCX's `ucs_status_t`.

use std::fmt;

macro_rules! statuses {
    ($($(#[$doc:meta])* $name:ident = $code:literal, $text:literal;)*) => {
        /// The kind of a failure. Success is `Ok`, so it has no variant.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i8)]
        #[non_exhaustive]
        pub enum Status {
            $($(#[$doc])* $name = $code,)*
        }

        impl Status {
            /// The status with this `ucs_status_t` value.
            pub fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }
        }
    };
}

statuses! {
    /// There is no such message, or no longer.
    NoMessage = -1, "no message is waiting";
    /// A queue is full for now. Make progress, and try again.
    NoResource = -2, "no room now; make progress and try again";
    /// A system call, a device or a generic datatype failed, or a peer broke the protocol.
    Io = -3, "input/output error";
    /// Memory could not be had.
    NoMemory = -4, "out of memory";
    /// An argument or a setting is wrong.
    InvalidParam = -5, "invalid parameter";
    /// No path leads to the peer, or nothing is at its address.
    Unreachable = -6, "the peer is unreachable";
    /// An address or a key is damaged, or names memory that is no longer mapped.
    InvalidAddress = -7, "invalid address or key";
    /// The message is longer than the buffer.
    Truncated = -9, "the message is longer than the buffer";
    /// Nothing has that name.
    NoElement = -12, "no such element";
    /// The host lacks the device, or the settings leave none.
    NoDevice = -14, "no such device";
    /// Something else is under way, and has to end first.
    Busy = -15, "busy";
    /// The request was canceled, or its endpoint or worker was closed.
    Canceled = -16, "canceled";
    /// A peer's shared memory is not as it should be.
    SharedMemory = -17, "shared memory error";
    /// The name or the key is taken.
    AlreadyExists = -18, "already exists";
    /// An access passes an end of its region.
    OutOfRange = -19, "out of range";
    /// A connect or a close ran out of time.
    TimedOut = -20, "timed out";
    /// A limit was reached, which the message names.
    ExceedsLimit = -21, "a limit was reached";
    /// The transport, the memory or the format version does not allow it.
    Unsupported = -22, "unsupported operation";
    /// A key lacks the right, or the peer refused the connection.
    Rejected = -23, "refused by the peer";
    /// The endpoint has been closed, or was inherited through `fork`.
    NotConnected = -24, "the endpoint is not connected";
    /// The peer has closed, exited or been killed.
    ConnectionReset = -25, "the peer closed the connection";
    /// A connected peer has stopped answering.
    EndpointTimeout = -80, "the peer stopped answering";
}

impl Status {
    /// The `ucs_status_t` value.
    pub fn code(self) -> i8 {
        self as i8
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

impl std::error::Error for Status {}
