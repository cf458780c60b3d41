package main

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// newClient creates a client with the TLS and SASL settings from the file at $CLIENT_PROPERTIES,
// which uses librdkafka's setting names.
func newClient(address string, options ...kgo.Opt) (*kgo.Client, error) {
	options = append(options, kgo.SeedBrokers(address))
	path, isSet := os.LookupEnv("CLIENT_PROPERTIES")
	if !isSet {
		return kgo.NewClient(options...)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for line := range strings.SplitSeq(string(content), "\n") {
		name, value, _ := strings.Cut(line, "=")
		settings[name] = value
	}
	if strings.HasSuffix(settings["security.protocol"], "SSL") {
		config, err := loadTLSConfig(settings)
		if err != nil {
			return nil, err
		}
		options = append(options, kgo.DialTLSConfig(config))
	}
	user := settings["sasl.username"]
	password := settings["sasl.password"]
	switch settings["sasl.mechanism"] {
	case "PLAIN":
		options = append(options, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	case "SCRAM-SHA-256":
		options = append(options, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	case "SCRAM-SHA-512":
		options = append(options, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	}
	// franz-go retries after an authentication failure, and reports the error only to its logger.
	return kgo.NewClient(append(options, kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)))...)
}

func loadTLSConfig(settings map[string]string) (*tls.Config, error) {
	caPEM, err := os.ReadFile(settings["ssl.ca.location"])
	if err != nil {
		return nil, err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(caPEM)
	if path := settings["ssl.certificate.location"]; path != "" {
		certificate, err := tls.LoadX509KeyPair(path, settings["ssl.key.location"])
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}
