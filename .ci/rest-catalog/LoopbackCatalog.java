package org.apache.iceberg.rest;

import java.util.Map;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.catalog.Catalog;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.server.ServerConnector;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.servlet.ServletHolder;
import org.eclipse.jetty.util.ssl.SslContextFactory;

/**
 * Serves Iceberg Java's REST catalog over TLS on loopback: {@code PORT KEYSTORE PASSWORD}.
 *
 * <p>Its own launcher listens on every interface, without TLS. Like it, this one takes the
 * catalog's properties from {@code CATALOG_*} variables.
 */
public final class LoopbackCatalog {
  public static void main(String[] args) throws Exception {
    Map<String, String> properties = RCKUtils.environmentCatalogConfig();
    Catalog catalog = CatalogUtil.buildIcebergCatalog("backend", properties, null);
    var adapter =
        new RESTServerCatalogAdapter(new RESTCatalogServer.CatalogContext(catalog, properties));
    var handler = new ServletContextHandler(ServletContextHandler.NO_SESSIONS);
    handler.addServlet(new ServletHolder(new RESTCatalogServlet(adapter)), "/*");

    var tls = new SslContextFactory.Server();
    tls.setKeyStorePath(args[1]);
    tls.setKeyStorePassword(args[2]);
    var server = new Server();
    var connector = new ServerConnector(server, tls);
    connector.setHost("127.0.0.1");
    connector.setPort(Integer.parseInt(args[0]));
    server.addConnector(connector);
    server.setHandler(handler);
    server.start();
    server.join();
  }
}
