// Command franz-go implements the command line in clients.py with the franz-go client.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/twmb/franz-go/pkg/kgo"
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func produceRecords(address, topic, codec string) error {
	client, err := newClient(
		address,
		kgo.AllowAutoTopicCreation(),
		kgo.ProducerBatchCompression(codecs[codec]),
	)
	if err != nil {
		return err
	}
	defer client.Close()
	var records []*kgo.Record
	scanner := bufio.NewScanner(os.Stdin)
	for scanner.Scan() {
		key, value, _ := strings.Cut(scanner.Text(), " ")
		record := kgo.KeyStringRecord(key, value)
		record.Topic = topic
		record.Headers = []kgo.RecordHeader{{Key: "codec", Value: []byte(codec)}}
		records = append(records, record)
	}
	if err := scanner.Err(); err != nil {
		return err
	}
	return client.ProduceSync(context.Background(), records...).FirstErr()
}

func consumeRecords(address, topic, countArgument string) error {
	remainingCount, err := strconv.Atoi(countArgument)
	if err != nil {
		return err
	}
	client, err := newClient(address, kgo.ConsumeTopics(topic))
	if err != nil {
		return err
	}
	defer client.Close()
	output := bufio.NewWriter(os.Stdout)
	for remainingCount > 0 {
		fetches := client.PollFetches(context.Background())
		if err := fetches.Err(); err != nil {
			return err
		}
		for _, record := range fetches.Records() {
			header := record.Headers[0]
			fmt.Fprintf(output, "%d %d %s %s %s=%s\n",
				record.Partition, record.Offset, record.Key, record.Value, header.Key, header.Value)
			remainingCount--
		}
	}
	return output.Flush()
}

func runGroupMember(address, topic, _ string) error {
	client, err := newClient(address, kgo.ConsumeTopics(topic), kgo.ConsumerGroup(topic))
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for ctx.Err() == nil {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil && ctx.Err() == nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) { fmt.Println(record.Partition, record.Offset) })
	}
	return client.CommitUncommittedOffsets(context.Background())
}

func main() {
	actions := map[string]func(string, string, string) error{
		"produce": produceRecords,
		"consume": consumeRecords,
		"group":   runGroupMember,
	}
	action := actions[os.Args[1]]
	if err := action(os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}
