//! Links the C front of `ucp` as `libucp.so.0`. `contrib/install` installs it under that name.

use ucp as _;
