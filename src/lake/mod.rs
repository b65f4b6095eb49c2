//! Catalogs and cloud stores, configured as PyIceberg configures them.
