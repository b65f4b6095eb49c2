//! Shredded variants, geometry, geography and `unknown`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion_iceberg_changes::{BatchWriter, OutputFormat, OutputStyle};
use iceberg::spec::PrimitiveType;
use parquet_variant_compute::{ShreddedSchemaBuilder, json_to_variant, shred_variant};
use serde_json::{Value as Json, json};

use super::forge::{batch, column, parquet, swap, table_of_ids};
use crate::bad_input::{FEED, session_of};
use crate::fixtures::format_fixture;
use crate::harness::{Outcome, rows, run, session};
use crate::support::{Mode, TestTable, orders, primitive_schema};

fn written(found: &Outcome, format: OutputFormat) -> Vec<u8> {
    let (mut bytes, style) = (Vec::new(), OutputStyle::default());
    let mut writer = BatchWriter::new(&mut bytes, format, style, found.plan.schema()).unwrap();
    found.batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
    bytes
}

#[tokio::test]
async fn a_variant_has_the_same_bytes_however_it_is_shredded() {
    let documents = [
        r#"{"a":1,"b":{"c":"x","d":[1,null]},"e":true}"#,
        r#"{"a":"one","b":5}"#,
        r#"{"a":null,"b":{}}"#,
        "[1,2]",
        "null",
    ];
    let texts: ArrayRef =
        Arc::new(documents.map(Some).into_iter().chain([None]).collect::<StringArray>());
    let plain = json_to_variant(&texts).unwrap();
    let shape = |paths: &[(&str, DataType)]| {
        let add = |shape: ShreddedSchemaBuilder, (path, kind): &(&str, DataType)| {
            shape.with_path(*path, kind).unwrap()
        };
        paths.iter().fold(ShreddedSchemaBuilder::new(), add).build()
    };
    let never = DataType::Timestamp(TimeUnit::Nanosecond, None);
    let shapes = [
        shape(&[("a", DataType::Int64), ("b.c", DataType::Utf8), ("z", never)]),
        shape(&[("e", DataType::Boolean)]),
        DataType::new_list(DataType::Int32, true),
    ];
    let read = async |variants: ArrayRef, select: &str| {
        let (mut table, ids) = (table_of_ids(6), Int64Array::from_iter_values(0..6));
        let stored = batch([(Some(1), "id", Arc::new(ids)), (Some(2), "a", variants)]);
        swap(&mut table, &[column(2, "a", "variant")], &parquet(&stored, None));
        let query = format!("SELECT {select} FROM changes('shop_orders', NULL)");
        rows(&session_of(&table).await, &query).await
    };
    let expected =
        documents.iter().chain(&["NULL"]).enumerate().map(|(id, text)| format!("{id} {text}"));
    assert_eq!(
        read(plain.clone().into(), "id, variant_to_json(a)").await,
        Vec::from_iter(expected)
    );
    let bytes = read(plain.clone().into(), "id, a").await;
    for shape in shapes {
        assert_eq!(
            read(shred_variant(&plain, &shape).unwrap().into(), "id, a").await,
            bytes,
            "{shape}"
        );
    }
}

#[tokio::test]
async fn variants_are_json_in_text_formats() {
    let query = format!(
        "SELECT after.doc AS doc, variant_get(after.doc, 'n') AS n, named_struct('in', after.doc) AS nested \
         FROM change_events('{}', NULL, 'seq:1') WHERE after.id = 3",
        format_fixture("variant_shredded")
    );
    let found = run(&session(), &query).await;
    let text = |format| String::from_utf8(written(&found, format)).unwrap();
    let doc = json!({"kind": "click", "n": "many"});
    let line: Json = serde_json::from_str(&text(OutputFormat::Jsonl)).unwrap();
    assert_eq!(line, json!({"doc": doc, "n": "many", "nested": {"in": doc}}));
    let csv = text(OutputFormat::Csv);
    assert!(csv.contains(r#""{""kind"":""click"",""n"":""many""}","""many""","#), "{csv}");
    assert!(text(OutputFormat::Table).contains(r#"| {"kind":"click","n":"many"} | "many" |"#));
}

#[tokio::test]
async fn spatial_columns_are_wkb_with_geoarrow_types_and_their_bounds_are_not_bytes() {
    let point = [&[1, 1, 0, 0, 0][..], &3f64.to_le_bytes(), &4f64.to_le_bytes()].concat();
    let columns = [("id", PrimitiveType::Long), ("place", PrimitiveType::Binary)];
    let mut table = TestTable::new(3, primitive_schema(columns));
    // As bytes, the recorded bounds rule the point out.
    table.append(&table.batch(json!([[0, "0000000000000840"]])));
    let places = Arc::new(BinaryArray::from_vec(vec![&point]));
    let stored =
        batch([(Some(1), "id", Arc::new(Int64Array::from(vec![0]))), (Some(2), "place", places)]);
    std::fs::write(table.files()[0].path(), parquet(&stored, None)).unwrap();
    table.publish_edited(|metadata| {
        let fields = metadata["schemas"][0]["fields"].as_array_mut().unwrap();
        fields[1]["type"] = json!("geography(srid:4326, vincenty)");
        let list = json!({"type": "list", "element-id": 4, "element": "geometry", "element-required": false});
        fields.push(column(3, "route", list));
    });
    let hex: String = point.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat();
    let query =
        format!("SELECT place, route FROM changes('shop_orders', NULL) WHERE place = X'{hex}'");
    let found = run(&session_of(&table).await, &query).await;
    assert_eq!(found.rows(), [format!("{hex} NULL")]);

    let schema = found.batches[0].schema();
    let DataType::List(element) = schema.field(1).data_type() else { panic!("{schema}") };
    for (field, expected) in [
        (schema.field(0), json!({"crs": "4326", "crs_type": "srid", "edges": "vincenty"})),
        (element, json!({"crs": "OGC:CRS84"})),
    ] {
        assert_eq!(field.extension_type_name(), Some("geoarrow.wkb"));
        let metadata: Json =
            serde_json::from_str(field.extension_type_metadata().unwrap()).unwrap();
        assert_eq!(metadata, expected);
    }
}

#[tokio::test]
async fn unknown_is_null_until_it_is_given_a_type() {
    let mut table = TestTable::new(3, orders());
    table.append(&table.generate(0..3, &["i", "'ignored'"]));
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id = 1", &[("amount", "5")]));
    let with_unknowns = |metadata: &mut Json| {
        let fields = metadata["schemas"][0]["fields"].as_array_mut().unwrap();
        fields[1]["type"] = json!("unknown");
        let inner = [column(21, "inner", "unknown"), column(22, "n", "int")];
        fields.push(column(20, "outer", json!({"type": "struct", "fields": inner})));
        fields.push(column(23, "later", "unknown"));
    };
    table.publish_edited(with_unknowns);
    let ctx = session_of(&table).await;
    for options in ["", ", key => 'id'", ", key => 'id, name, outer.inner'"] {
        let query = format!(
            "SELECT id, name, later FROM changes('shop_orders', 'main~1'{options}) WHERE name IS NULL"
        );
        let found = run(&ctx, &query).await;
        assert_eq!(found.rows(), ["1 NULL NULL", "1 NULL NULL"]);
        assert_eq!(found.batches[0].column(1).data_type(), &DataType::Null);
    }
    let found = run(&ctx, FEED).await;
    assert!(written(&found, OutputFormat::Parquet).ends_with(b"PAR1"));
    assert!(
        String::from_utf8(written(&found, OutputFormat::Jsonl)).unwrap().contains(r#""name":null"#)
    );
    assert!(String::from_utf8(written(&found, OutputFormat::Csv)).unwrap().contains("\n0,,"));

    table.publish_edited(|metadata| {
        with_unknowns(metadata);
        let mut next = metadata["schemas"][0].clone();
        next["schema-id"] = json!(1);
        next["fields"][5]["type"] = json!("long");
        metadata["schemas"].as_array_mut().unwrap().push(next);
        metadata["current-schema-id"] = json!(1);
    });
    let query = "SELECT arrow_typeof(later), later FROM changes('shop_orders', 'main~1')";
    assert_eq!(rows(&ctx, query).await, ["Int64 NULL", "Int64 NULL"]);
}
