//! The test-side writer makes tables that the `iceberg` crate reads as intended.

use futures::TryStreamExt;
use iceberg::TableIdent;
use iceberg::io::FileIO;
use iceberg::spec::Transform;
use iceberg::table::StaticTable;
use itertools::Itertools;
use serde_json::json;

use crate::support::{Mode, Scope, TestTable, lines, orders};

async fn assert_holds(table: &TestTable, expected: &[&str]) {
    let name = TableIdent::from_strs(["db", "t"]).unwrap();
    let path = table.metadata_path();
    let loaded = StaticTable::from_metadata_file(&path, name, FileIO::new_with_fs()).await.unwrap();
    let stream = loaded.scan().build().unwrap().to_arrow().await.unwrap();
    let batches: Vec<_> = stream.try_collect().await.unwrap();
    assert_eq!(lines(&batches).iter().sorted().collect_vec(), expected, "iceberg's scan");
    assert_eq!(lines(&[table.scan()]).iter().sorted().collect_vec(), expected, "the writer's scan");
}

#[tokio::test]
async fn every_kind_of_commit_reads_back() {
    use Mode::{CopyOnWrite, MergeOnRead, MergeOnReadByPartition};
    let cases = [(1, CopyOnWrite), (2, MergeOnRead), (2, MergeOnReadByPartition), (3, MergeOnRead)];
    for (version, mode) in cases {
        let mut table = TestTable::new(version, orders());
        table.partition_by(&[("id", Transform::Bucket(2))]);
        let first = table.append(&table.generate(0..4, &["i", "'n'", "'SE'", "i * 10"]));
        table.commit(|c| c.delete(mode, "id = 0"));
        table.commit(|c| c.update(mode, "id = 1", &[("amount", "amount + 1")]));
        assert_holds(&table, &["1 n SE 11", "2 n SE 20", "3 n SE 30"]).await;

        if version >= 2 {
            let (two, three) = (json!([[2, "Bo", null, 0]]), json!([[3, null, null, null]]));
            let (two, three) = (table.batch(two), table.batch(three));
            table.commit(|c| c.upsert(&["id"], &two));
            table.commit(|c| c.delete_keys(Scope::Partition, &["id"], &three));
            assert_holds(&table, &["1 n SE 11", "2 Bo NULL 0"]).await;
            table.compact();
            assert_holds(&table, &["1 n SE 11", "2 Bo NULL 0"]).await;
        }

        table.rollback(first);
        table.expire(0);
        table.remove_orphans();
        assert_holds(&table, &["0 n SE 0", "1 n SE 10", "2 n SE 20", "3 n SE 30"]).await;
    }
}

#[test]
fn rewritten_rows_keep_their_lineage() {
    let mut table = TestTable::new(3, orders());
    table.append(&table.generate(0..2, &["i"]));
    table.append(&table.generate(2..3, &["i"]));
    table.commit(|c| c.update(Mode::CopyOnWrite, "id = 1", &[("amount", "5")]));
    table.compact();
    let lineage = table.scan_with_lineage().project(&[0, 4, 5]).unwrap();
    assert_eq!(lines(&[lineage]).iter().sorted().collect_vec(), ["0 0 1", "1 1 3", "2 2 2"]);
}
