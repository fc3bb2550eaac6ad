//! The cases that `make test` spares some configurations.

use super::{Config, full_scale};

/// Left to the soak on every configuration with GPU buffers. They mostly wait for a timer, or move
/// datatypes that are on the host anyway.
const SLOW: &[&str] = &[
    "adapter_failover::a_port_may",
    "adapter_failover::a_silent",
    "adapter_failover::each_port",
    "adapter_failover::rc_gives_way",
    "adapter_failover::the_only_path",
    "credit::a_close_outwaits",
    "credit::a_flood_does_not_hold_up",
    "credit::a_flood_that_nobody_waits_for",
    "credit::blocking_sends",
    "credit::senders_that_are_held",
    "credit::the_budget_gives_way",
    "datatype::a_ranged_value_waits",
    "datatype::packed_values_carry",
    "datatype::ranged_values_carry_tags",
    "death::a_busy_peer",
    "death::a_stopped_peer",
    "guest::a_fork_while",
    "guest::sixty_four_workers",
    "outage::",
    "sleep::an_idle_sleeper",
    "stall::",
];

/// These wait for timers too, which encryption does not change.
const SLOW_ON_TCP: &[&str] = &["tcp::a_peer_that_only_stops", "tcp::a_silent_host"];

/// Takes the name of a case from its group on.
pub(super) fn is_left_out(name: &str, config: &Config) -> bool {
    let is_in = |list: &[&str]| list.iter().any(|start| name.starts_with(start));
    match config.name {
        "tcp_tls" => !full_scale() && (is_in(SLOW) || is_in(SLOW_ON_TCP)),
        _ => config.is_hurried() && is_in(SLOW),
    }
}
