// Command judge puts questions to Kubernetes' own allocator and admission CEL, and knows nothing of gpufrac.
//
// It reads one JSON question after another from standard input, and answers each on a line.
package main

import (
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
)

type question struct {
	Allocate        *allocation
	CompileSelector *selector
	Register        *registration
	Admit           *request
}

func (q question) answer() (any, error) {
	switch {
	case q.Allocate != nil:
		return q.Allocate.run()
	case q.CompileSelector != nil:
		return q.CompileSelector.compile()
	case q.Register != nil:
		return nil, q.Register.compile()
	case q.Admit != nil:
		return q.Admit.evaluate()
	}
	return nil, errors.New("the question is empty")
}

func main() {
	questions, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	// A field that this release does not know is one that its API server would drop.
	questions.DisallowUnknownFields()
	for {
		var q question
		var answer any
		err := questions.Decode(&q)
		if err == io.EOF {
			return
		}
		if err == nil {
			answer, err = q.answer()
		}
		reply := map[string]any{"answer": answer}
		if err != nil {
			reply = map[string]any{"error": err.Error()}
		}
		if err := answers.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}
