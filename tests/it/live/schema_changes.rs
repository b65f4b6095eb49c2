//! A reader with a cursor meets a new schema.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field};
use datafusion_iceberg_changes::{
    AcceptSchema, ChangeFeed, ChangesOptions, Error, FeedEvent, SchemaChangeKind, TableSource,
};
use futures::TryStreamExt;
use iceberg::spec::{
    ListType, Literal, MapType, NestedField, NestedFieldRef, PrimitiveType, StructType, Type,
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::command::Home;
use super::formats::{from_arrow, from_parquet};
use super::replica::{changes, insert, three_commits};
use crate::harness::session;
use crate::support::{TestTable, primitive_schema};

fn rename(table: &mut TestTable, column: usize, name: &str) {
    table.evolve(|fields| Arc::make_mut(&mut fields[column]).name = name.to_owned());
}

fn text(id: i32, name: &str) -> NestedField {
    NestedField::optional(id, name, PrimitiveType::String.into())
}

fn record(fields: impl IntoIterator<Item = NestedField>) -> Type {
    StructType::new(fields.into_iter().map(Arc::new).collect()).into()
}

/// `stops`: a list of maps of structs of `leaves`, with the ids 5 to 8 above them.
fn stops(leaves: impl IntoIterator<Item = NestedField>) -> NestedFieldRef {
    let key = NestedField::map_key_element(7, PrimitiveType::String.into());
    let value = NestedField::map_value_element(8, record(leaves), false);
    let map = Type::Map(MapType::new(key.into(), value.into()));
    let list = Type::List(ListType::new(NestedField::list_element(6, map, false).into()));
    NestedField::optional(5, "stops", list).into()
}

/// A table, and a reader whose cursor is at its head.
fn caught_up(flags: &[&str]) -> (TestTable, Home) {
    let ((table, _), home) = (three_commits(3), Home::new());
    home.resume(table.path(), flags).text();
    (table, home)
}

#[test]
fn a_rename_stops_the_reader_until_its_schema_is_accepted() {
    let (mut table, home) = caught_up(&[]);
    let before = home.read("cursor.json");
    rename(&mut table, 1, "client");
    assert_eq!(home.resume(table.path(), &[]).text(), "", "there is no step to stop before");
    insert(&mut table, 3);
    for flags in [
        &[][..],
        &["--format=arrow"],
        &["--exec=cat"],
        &["--accept-schema=0"],
        &["--accept-schema=7"],
    ] {
        let stopped = home.resume(table.path(), flags);
        stopped.fails(4, "`name` was renamed to `client`");
        stopped.fails(4, "--accept-schema 1");
        assert_eq!((stopped.stdout.len(), home.read("cursor.json")), (0, before.clone()));
    }
    home.resume(table.path(), &["--accept-schema=all"]).fails(2, "`any`");

    table.add_column("note", PrimitiveType::String);
    assert_eq!(home.resume(table.path(), &["--accept-schema=1"]).json()[0]["client"], "Ada");
    insert(&mut table, 4);
    assert_eq!(changes(&home.resume(table.path(), &[]).json()), ["INSERT 4"]);

    rename(&mut table, 1, "name");
    insert(&mut table, 5);
    for earlier in ["--accept-schema=0", "--accept-schema=1"] {
        home.resume(table.path(), &[earlier]).fails(4, "`client` was renamed to `name`");
    }
}

#[test]
fn changes_inside_nested_values_stop_the_reader_too() {
    let with_default = text(10, "zip").with_initial_default(Literal::string("00"));
    for (leaves, words) in [
        (
            vec![text(9, "town")],
            "`stops.element.value.city` was renamed to `stops.element.value.town`",
        ),
        (
            vec![text(9, "city"), with_default],
            "`stops.element.value.zip` was added with the default \"00\"",
        ),
    ] {
        let (mut table, home) = caught_up(&["--from=main"]);
        table.evolve(|fields| fields.push(stops([text(9, "city")])));
        insert(&mut table, 3);
        let went_on = home.resume(table.path(), &[]);
        assert!(went_on.stderr.contains("`stops` was added"), "{}", went_on.stderr);
        assert_eq!(changes(&went_on.json()), ["INSERT 3"]);

        table.evolve(|fields| fields[4] = stops(leaves));
        insert(&mut table, 4);
        home.resume(table.path(), &[]).fails(4, words);
    }
}

#[test]
fn changes_outside_the_output_do_not_concern_the_reader() {
    let (mut table, home) = caught_up(&["--columns=id"]);
    rename(&mut table, 1, "client");
    table.drop_column("amount");
    table.append(&table.batch(json!([[3, "Cy", "SE"]])));
    let done = home.resume(table.path(), &["--columns=id"]);
    assert_eq!((changes(&done.json()), done.stderr.as_str()), (vec!["INSERT 3".to_owned()], ""));
}

#[test]
fn a_dropped_column_leaves_the_chosen_ones_with_a_warning() {
    let flags = ["--columns=id,amount"];
    let (mut table, home) = caught_up(&flags);
    table.drop_column("amount");
    for (id, is_news) in [(3, true), (4, false)] {
        table.append(&table.batch(json!([[id, "Cy", "SE"]])));
        let done = home.resume(table.path(), &flags);
        assert_eq!(changes(&done.json()), [format!("INSERT {id}")]);
        assert_eq!(done.stderr.contains("`amount` was dropped"), is_news, "{}", done.stderr);
    }
}

#[test]
fn a_command_is_told_the_changes_with_the_first_step_in_the_new_schema() {
    let columns =
        [("id", PrimitiveType::Int), ("a", PrimitiveType::String), ("b", PrimitiveType::String)];
    let (mut table, home) = (TestTable::new(3, primitive_schema(columns)), Home::new());
    table.append(&table.batch(json!([[1, "x", "y"]])));
    let flags = ["--accept-schema=any", "--exec", "printenv ICEBERG_CHANGES_SCHEMA_CHANGES"];
    assert_eq!(home.resume(table.path(), &flags).json(), [json!([])]);
    table.evolve(|fields| {
        fields[0] = NestedField::optional(1, "key", PrimitiveType::Long.into()).into();
        fields[2] = text(4, "c").with_initial_default(Literal::string("EUR")).into();
    });
    table.append(&table.batch(json!([[2, "x", "y"]])));
    table.append(&table.batch(json!([[3, "x", "y"]])));
    let expected = json!([
        {"field_id": 3, "change": "dropped", "name": "b", "type": "string"},
        {"field_id": 1, "change": "renamed", "name": "key", "old_name": "id", "type": "long"},
        {"field_id": 1, "change": "widened", "name": "key", "old_type": "int", "type": "long"},
        {"field_id": 4, "change": "added", "name": "c", "default": "EUR", "type": "string"},
    ]);
    assert_eq!(home.resume(table.path(), &flags).json(), [expected, json!([])]);
}

#[test]
fn options_go_on_with_either_name_of_a_renamed_column() {
    let old = ["--key=id", "--columns=id,name", "--filter=country != 'country' AND id > 0"];
    let new = ["--key=nr", "--columns=nr,name", "--filter=\"Home land\" != 'country' AND nr > 0"];
    let accepting = |flags: [&'static str; 3]| [&flags[..], &["--accept-schema=any"]].concat();
    for switches_at_once in [false, true] {
        let (mut table, home) = caught_up(&old);
        rename(&mut table, 0, "nr");
        rename(&mut table, 2, "Home land");
        insert(&mut table, 3);
        for flags in [old, new] {
            home.resume(table.path(), &flags).fails(4, "`id` was renamed to `nr`");
        }
        let other = [new[0], "--columns=nr,amount", new[2]];
        home.resume(table.path(), &accepting(other)).fails(1, "other options");

        let first = if switches_at_once { new } else { old };
        let numbers = |rows: Vec<Value>| rows.iter().map(|row| row["nr"].clone()).collect_vec();
        let accepted = home.resume(table.path(), &[&first[..], &["--accept-schema=any"]].concat());
        assert_eq!(numbers(accepted.json()), [3]);
        insert(&mut table, 4);
        assert_eq!(numbers(home.resume(table.path(), &first).json()), [4]);
        insert(&mut table, 5);
        assert_eq!(numbers(home.resume(table.path(), &new).json()), [5]);
    }
}

#[test]
fn an_old_name_in_the_options_never_passes_to_a_new_column() {
    let flags = ["--columns=id", "--filter=country = 'SE'"];
    let (mut table, home) = caught_up(&flags);
    rename(&mut table, 2, "land");
    insert(&mut table, 3);
    assert_eq!(changes(&home.resume(table.path(), &flags).json()), ["INSERT 3"]);
    table.add_column("country", PrimitiveType::String);
    insert(&mut table, 4);
    home.resume(table.path(), &flags).fails(3, "`country`");
    let renamed = home.resume(table.path(), &["--columns=id", "--filter=land = 'SE'"]);
    assert_eq!(changes(&renamed.json()), ["INSERT 4"]);
}

#[test]
fn a_column_that_comes_back_with_its_values_needs_a_reload() {
    let (mut table, home) = caught_up(&[]);
    let amount = table.schema().as_struct().fields()[3].clone();
    table.drop_column("amount");
    table.append(&table.batch(json!([[3, "Cy", "SE"]])));
    home.resume(table.path(), &[]).text();
    table.evolve(|fields| fields.push(amount));
    insert(&mut table, 4);
    home.resume(table.path(), &["--accept-schema=any"]).fails(3, "`amount` is back");
}

#[test]
fn a_follower_without_a_cursor_stops_with_a_complete_file() {
    let ((mut table, [.., third]), home) = (three_commits(2), Home::new());
    let mut command =
        home.command(&["read", table.path(), "-f", "--poll-interval=10ms", "--format=parquet"]);
    let follower = super::command::Running::start(
        command.env("RUST_LOG", "datafusion_iceberg_changes::sink=debug"),
    );
    follower.until_it_says("waiting for a commit");
    rename(&mut table, 1, "client");
    insert(&mut table, 3);
    let stopped = follower.wait();
    stopped.fails(4, &format!("--from {third}"));
    stopped.fails(4, "`name` was renamed to `client`");
    assert_eq!(
        from_parquet(&stopped.stdout).unwrap().iter().map(RecordBatch::num_rows).sum::<usize>(),
        5
    );
}

#[tokio::test]
async fn a_stream_names_the_changes_and_can_follow_a_swap_by_field_id() {
    let (mut table, _) = three_commits(2);
    let options = ChangesOptions::new().with_key(["id"]);
    let feed = ChangeFeed::new(TableSource::path(table.path()), options);
    let read = async |feed: ChangeFeed| feed.stream(&session()).try_collect::<Vec<_>>().await;
    let Some(FeedEvent::End(cursor)) = read(feed.clone()).await.unwrap().pop() else { panic!() };
    let feed = feed.with_cursor(cursor);

    rename(&mut table, 1, "client");
    insert(&mut table, 3);
    let Err(Error::SchemaChanged { schema_id: 1, changes, .. }) = read(feed.clone()).await else {
        panic!("the stream went on")
    };
    assert_eq!((changes[0].field_id(), changes[0].name()), (2, "client".to_owned()));
    assert!(
        matches!(&changes[0].kind, SchemaChangeKind::Renamed { old_path } if old_path == &["name"])
    );

    rename(&mut table, 2, "name");
    rename(&mut table, 1, "country");
    let by_name = read(feed.clone().with_accepted_schema(AcceptSchema::Any)).await;
    assert!(matches!(by_name, Err(Error::NeedsFullReload(_))), "{by_name:?}");
    let events = read(feed.with_accepted_schema(AcceptSchema::ByFieldId)).await.unwrap();
    let FeedEvent::Begin(step) = &events[1] else { panic!("{events:?}") };
    assert_eq!(step.key_field_ids, [1]);
    assert_eq!(
        step.schema_changes.iter().join("; "),
        "`name` was renamed to `country`; `country` was renamed to `name`"
    );
}

/// The ids in `field`, depth first.
fn field_ids(field: &Field) -> Vec<i32> {
    let children = match field.data_type() {
        DataType::Struct(fields) => fields.to_vec(),
        DataType::List(child) | DataType::Map(child, _) => vec![child.clone()],
        _ => vec![],
    };
    let own = field.metadata().get("PARQUET:field_id").map(|id| id.parse().unwrap());
    own.into_iter().chain(children.iter().flat_map(|child| field_ids(child))).collect()
}

#[test]
fn arrow_and_parquet_carry_field_ids_at_every_depth() {
    let (mut table, _) = three_commits(2);
    table.evolve(|fields| fields.push(stops([text(9, "city")])));
    table.append(&table.batch(json!([[3, "Cy", "SE", 30, [{"home": ["Umeå"]}, null]]])));
    let all = (1..=9).collect_vec();
    let query = format!(
        "SELECT stops AS s, id + 1, amount FROM changes('{}', NULL) c WHERE id > 0 ORDER BY id LIMIT 9",
        table.path()
    );
    for (args, expected) in [
        (&["read", table.path()][..], all.clone()),
        (&["read", table.path(), "--events"], all.repeat(2)),
        (&["sql", &query], vec![5, 6, 7, 8, 9, 4]),
    ] {
        let run = |format| Home::new().run(&[args, &["--format", format]].concat());
        for batches in [from_arrow(run("arrow").bytes()), from_parquet(run("parquet").bytes())] {
            let schema = batches.unwrap()[0].schema();
            assert_eq!(
                schema.fields().iter().flat_map(|field| field_ids(field)).collect_vec(),
                expected
            );
        }
        assert!(run("jsonl").text().contains(r#"[{"home":{"city":"Umeå"}},null]"#));
    }
}
