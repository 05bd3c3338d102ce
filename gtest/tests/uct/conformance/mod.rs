//! The contract of an interface, run on every transport. Where a transport lacks an operation,
//! the test checks that it says so.

mod memory;
mod messages;

use memory::*;
pub(crate) use memory::{contents, expose, fetch, get, put};
use messages::*;
pub(crate) use messages::{fill, send};

gtest::for_each_variant! {
    [
        loopback: "TLS=self",
        shm: r"TLS=\shm",
        shm_without_budget: r"TLS=\shm SHM_RING_BUDGET=0 SHM_RING_SIZE=128k",
        cma: "TLS=cma",
        tcp: "TLS=tcp",
        tcp_ipv6: "TLS=tcp TCP_AF_PRIO=inet6",
        tcp_small_buffers_no_gather: "TLS=tcp TCP_GATHER=n TCP_SNDBUF=64k",
        // A keepalive would hide a lost wake-up.
        #[ignore = "needs an adapter: run contrib/test-rdma"]
        rdma: &gtest::rdma_settings("RC_KEEPALIVE_INTERVAL=inf"),
    ]
    [
        messages_of_every_form_arrive_once_and_in_order,
        a_reply_goes_back_on_the_accepted_endpoint,
        sizes_past_the_limits_are_refused,
        back_pressure_refuses_without_loss_and_then_says_writable,
        a_packer_may_send_less_or_panic,
        completed_sends_arrive_before_closed,
        a_dropped_interface_closes_its_peers,
        an_interface_reaches_itself,
        both_sides_may_connect_at_once,
        a_round_ends_under_a_flood,
        an_armed_interface_is_woken_by_a_message,
        an_armed_sender_is_woken_by_room,
        a_damaged_address_is_refused,
        puts_and_gets_agree_with_a_model,
        atomics_agree_with_a_model,
        atomics_from_two_threads_lose_nothing,
        registered_memory_is_reachable,
        a_fence_orders_a_flag_after_its_data,
        a_key_gives_only_its_range_and_rights,
        a_forged_key_gives_nothing,
        a_freed_region_is_unreachable,
        a_damaged_key_is_refused,
    ]
}
