import java.io.File;
import java.net.InetAddress;
import java.net.ServerSocket;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;

/**
 * Serves HDFS on loopback: {@code PORT HTTP_PORT READY_PORT FOLDER}.
 *
 * <p>The third port opens when the data node can take files.
 */
public final class LoopbackHdfs {
  public static void main(String[] args) throws Exception {
    Configuration conf = new Configuration();
    // Small blocks, so that a read crosses several.
    conf.setInt("dfs.namenode.fs-limits.min-block-size", 1024);
    conf.setInt("dfs.blocksize", 2048);
    new MiniDFSCluster.Builder(conf, new File(args[3]))
        .nameNodePort(Integer.parseInt(args[0]))
        .nameNodeHttpPort(Integer.parseInt(args[1]))
        .build()
        .waitActive();
    try (var ready = new ServerSocket(Integer.parseInt(args[2]), 1, InetAddress.getLoopbackAddress())) {
      while (true) {
        ready.accept().close();
      }
    }
  }
}
