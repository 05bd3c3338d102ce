//! The kinds of failure, numbered as in UCX's `ucs_status_t`.

use std::fmt;

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        /// The kind of a failure. Success is `Ok`, so it has no variant.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i8)]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = concat!("Reads \"", $text, "\".")] $name = $code,)*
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
    NoMessage = -1, "no message is waiting";
    NoResource = -2, "no room now; make progress and try again";
    Io = -3, "input/output error";
    NoMemory = -4, "out of memory";
    InvalidParam = -5, "invalid parameter";
    Unreachable = -6, "the peer is unreachable";
    InvalidAddress = -7, "invalid address or key";
    Truncated = -9, "the message is longer than the buffer";
    NoElement = -12, "no such element";
    NoDevice = -14, "no such device";
    Busy = -15, "busy";
    Canceled = -16, "canceled";
    SharedMemory = -17, "shared memory error";
    AlreadyExists = -18, "already exists";
    OutOfRange = -19, "out of range";
    TimedOut = -20, "timed out";
    ExceedsLimit = -21, "a limit was reached";
    Unsupported = -22, "unsupported operation";
    Rejected = -23, "refused by the peer";
    NotConnected = -24, "the endpoint is not connected";
    ConnectionReset = -25, "the peer closed the connection";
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
