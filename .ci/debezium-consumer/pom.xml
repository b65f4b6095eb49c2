<!-- The class path of the debezium-json decoder of Flink, which reads our Debezium output. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>datafusion-iceberg-changes</groupId>
  <artifactId>debezium-consumer</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.flink</groupId>
      <artifactId>flink-json</artifactId>
      <version>1.20.1</version>
    </dependency>
    <dependency>
      <groupId>org.apache.flink</groupId>
      <artifactId>flink-table-common</artifactId>
      <version>1.20.1</version>
    </dependency>
  </dependencies>
</project>
