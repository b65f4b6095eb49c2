import static org.apache.flink.table.api.DataTypes.*;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import org.apache.flink.api.common.functions.util.ListCollector;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.formats.common.TimestampFormat;
import org.apache.flink.formats.json.debezium.DebeziumJsonDeserializationSchema;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;

/** Decodes the all_types fixture's messages on stdin as Flink does, and prints each row. */
public class Consumer {
  public static void main(String[] arguments) throws Exception {
    DataType table =
        ROW(
            FIELD("id", BIGINT()),
            FIELD("b", BOOLEAN()),
            FIELD("d", DOUBLE()),
            FIELD("dec", DECIMAL(38, 10)),
            FIELD("day", DATE()),
            FIELD("tz", TIMESTAMP_LTZ(6)),
            FIELD("ts", TIMESTAMP(6)),
            FIELD("s", STRING()),
            FIELD("bin", BYTES()));
    var decoder =
        new DebeziumJsonDeserializationSchema(
            table, List.of(), TypeInformation.of(RowData.class), false, false, TimestampFormat.ISO_8601);
    decoder.open(null);
    var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    List<RowData> rows = new ArrayList<>();
    for (String line : lines.lines().toList()) {
      String value = line.substring(line.indexOf('\t') + 1);
      decoder.deserialize(value.getBytes(StandardCharsets.UTF_8), new ListCollector<>(rows));
    }
    RowType type = (RowType) table.getLogicalType();
    for (RowData row : rows) {
      var text = new StringBuilder(row.getRowKind().shortString());
      for (int at = 0; at < type.getFieldCount(); at++) {
        Object value = RowData.createFieldGetter(type.getTypeAt(at), at).getFieldOrNull(row);
        text.append('|').append(value instanceof byte[] bytes ? HexFormat.of().formatHex(bytes) : value);
      }
      System.out.write((text + "\n").getBytes(StandardCharsets.UTF_8));
    }
    System.out.flush();
  }
}
