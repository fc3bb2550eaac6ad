//! Services of rucx: errors, settings, logging, the engine lock and the async thread.
