// Implements the group action in clients.py with the kafkajs client.
const process = require("node:process");
const { Kafka, logLevel } = require("kafkajs");

async function runGroupMember(address, topic) {
  // kafkajs logs to stdout, which must contain only "PARTITION OFFSET" lines.
  const kafka = new Kafka({ brokers: [address], logLevel: logLevel.NOTHING });
  const consumer = kafka.consumer({ groupId: topic });
  process.once("SIGTERM", () => consumer.disconnect());
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => {
      process.stdout.write(`${partition} ${message.offset}\n`);
    },
  });
}

runGroupMember(process.argv[3], process.argv[4]);
