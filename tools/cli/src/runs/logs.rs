//! Logs on standard error, stamped with the fabric's time and the node that spoke.

use std::fmt;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

/// Starts logging. Processes forked later log too.
pub fn start(level: LevelFilter) {
    if level != LevelFilter::OFF {
        let timer: fn(&mut Writer) -> fmt::Result = stamp;
        let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
        // This fails only if logging has been started already.
        let _ = tracing::subscriber::set_global_default(logger.with_target(false).with_timer(timer).finish());
    }
}

fn stamp(out: &mut Writer) -> fmt::Result {
    genz_runtime::process::with_stamp(|time, node| {
        let ns = time.as_ns();
        write!(out, "{:>4}.{:09} {node:<8}", ns / 1_000_000_000, ns % 1_000_000_000)
    })
}
