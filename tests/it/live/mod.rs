//! The command line, the stream API and real servers.
