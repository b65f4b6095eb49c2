//! `sync` and `status`. Each scenario runs on SQLite, and under `.ci/checks/sync` on PostgreSQL.

#![cfg(all(feature = "cli", unix))]

/// Makes two tests of each function that takes a `&Db`.
macro_rules! on_both_databases {
    ($($scenario:ident),* $(,)?) => {
        mod sqlite {
            $(#[test]
            fn $scenario() {
                super::$scenario(&crate::sync::db::Db::sqlite());
            })*
        }
        mod postgres {
            $(#[test]
            #[ignore = "needs .ci/checks/sync"]
            fn $scenario() {
                super::$scenario(&crate::sync::db::Db::postgres());
            })*
        }
    };
}

mod constraints;
mod db;
mod debezium;
mod kills;
mod namespaces;
mod operating;
mod postgres;
mod released;
mod rows;
mod schemas;
mod shop;
mod types;
mod views;
