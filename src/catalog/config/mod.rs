//! PyIceberg's configuration, and the tables that people name by it.

mod known_properties;
mod pyiceberg;
mod resolver;

pub use resolver::TableResolver;
