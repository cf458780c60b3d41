import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.management.ManagementFactory;
import java.net.Socket;
import javax.management.JMException;
import javax.management.ObjectName;

/**
 * Runs Kafka for a benchmark. Arguments: CONFIG_FILE PORT. Prints one line once Kafka listens on
 * PORT, then prints the log flush count for each line read from stdin, and exits at end of input.
 */
public final class Launcher {
  private static final String FLUSH_MBEAN_NAME = "kafka.log:type=LogFlushStats,name=LogFlushRateAndTimeMs";

  private Launcher() {}

  public static void main(String[] arguments) {
    PrintStream output = System.out;
    System.setOut(System.err);
    Thread controlThread =
        new Thread(() -> serveFlushCounts(Integer.parseInt(arguments[1]), output));
    controlThread.setDaemon(true);
    controlThread.start();
    kafka.Kafka.main(new String[] {arguments[0]});
  }

  private static void serveFlushCounts(int port, PrintStream output) {
    try {
      while (!isListening(port)) {
        Thread.sleep(50);
      }
      output.println("Kafka is listening on 127.0.0.1:" + port + " (JDK " + Runtime.version() + ")");
      BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
      while (input.readLine() != null) {
        output.println(getFlushCount());
      }
    } catch (IOException | InterruptedException error) {
      error.printStackTrace();
    }
    Runtime.getRuntime().halt(0);
  }

  private static boolean isListening(int port) {
    try (Socket socket = new Socket("127.0.0.1", port)) {
      return socket.isConnected();
    } catch (IOException error) {
      return false;
    }
  }

  private static Object getFlushCount() {
    try {
      return ManagementFactory.getPlatformMBeanServer()
          .getAttribute(new ObjectName(FLUSH_MBEAN_NAME), "Count");
    } catch (JMException error) {
      // Kafka has not registered the MBean yet.
      return 0;
    }
  }
}
