// Package peers carries the members' calls to each other, as JSON over HTTP/2. Both ends of a connection prove that they
// have the cluster's key, in TLS with a key pair that is derived from it, so there is no certificate to manage.
package peers

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/net/netutil"
)

const (
	// maxConnections is far more than there are members, each of which needs one.
	maxConnections = 1024
	maxMessage     = 64 << 10
	// patience bounds a handshake, and the silence after which a connection is probed and then given up.
	patience = 2 * time.Second
)

// An Endpoint answers calls and makes them. It is safe for concurrent use.
type Endpoint struct {
	listener net.Listener
	mux      http.ServeMux
	server   http.Server
	client   http.Client
}

// Listen takes a port, on which Serve answers.
func Listen(addr netip.AddrPort, clusterKey []byte) (*Endpoint, error) {
	config, err := tlsConfig(clusterKey)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", addr.String())
	if err != nil {
		return nil, err
	}
	e, protocols := &Endpoint{listener: listener}, new(http.Protocols)
	protocols.SetHTTP2(true)
	http2 := &http.HTTP2Config{SendPingTimeout: patience, PingTimeout: patience, MaxConcurrentStreams: 4096}
	e.server = http.Server{
		Handler: &e.mux, TLSConfig: config, Protocols: protocols, HTTP2: http2, ReadHeaderTimeout: patience,
		ErrorLog: log.New(io.Discard, "", 0), // It would have a line for each stranger who connects.
	}
	e.client.Transport = &http.Transport{
		TLSClientConfig: config.Clone(), Protocols: protocols, HTTP2: http2, MaxConnsPerHost: 1, IdleConnTimeout: time.Hour,
		DialContext: (&net.Dialer{Timeout: patience}).DialContext, TLSHandshakeTimeout: patience,
	}
	return e, nil
}

func tlsConfig(clusterKey []byte) (*tls.Config, error) {
	seed, err := hkdf.Key(sha256.New, clusterKey, nil, "nfsrdmad peers", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	public, template := private.Public().(ed25519.PublicKey), new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		// The check of the public key takes the place of that of a chain.
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errors.New("the peer is not of this cluster")
			}
			return nil
		},
	}, err
}

// Addr returns where the endpoint listens.
func (e *Endpoint) Addr() netip.AddrPort {
	addr := e.listener.Addr().(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// Serve answers until Close.
func (e *Endpoint) Serve() {
	e.server.ServeTLS(netutil.LimitListener(e.listener, maxConnections), "", "")
}

// Close ends all connections.
func (e *Endpoint) Close() {
	e.server.Close()
	e.listener.Close()
	e.client.CloseIdleConnections()
}

// A Method is the name of a call, with the types of its request and its answer.
type Method[Request, Answer any] string

// Handle has an endpoint answer the method.
func (m Method[Request, Answer]) Handle(e *Endpoint, answer func(context.Context, Request) Answer) {
	e.mux.HandleFunc("POST /"+string(m), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(io.LimitReader(r.Body, maxMessage)).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		json.NewEncoder(w).Encode(answer(r.Context(), request)) // The caller notices a failure.
	})
}

// Call makes the call once.
func (m Method[Request, Answer]) Call(ctx context.Context, e *Endpoint, to netip.AddrPort, request Request) (answer Answer, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("https://%s/%s", to, m), bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	response, err := e.client.Do(post)
	if err != nil {
		return answer, errors.Unwrap(err) // The URL would only confuse.
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return answer, errors.New(response.Status)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxMessage)).Decode(&answer)
	return answer, err
}
