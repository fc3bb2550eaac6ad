//! Worker addresses, lane selection and the connection state machine of rucx.
