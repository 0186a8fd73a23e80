package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/webhook/predicates/rules"
	"k8s.io/apiserver/pkg/authentication/user"
)

// request is one write to the API server.
type request struct {
	Operation             admission.Operation
	Resource, Subresource string
	User                  user.DefaultInfo
	Namespace             *corev1.Namespace
	Object, OldObject     *json.RawMessage
}

var builtIn = func() runtime.Decoder {
	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(
		appsv1.AddToScheme, batchv1.AddToScheme, corev1.AddToScheme, resourcev1.AddToScheme,
	)
	utilruntime.Must(groups.AddToScheme(scheme))
	return serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
}()

// decode gives what the API server hands to CEL: a Go struct for a built-in kind, and maps for any other.
func decode(text *json.RawMessage) (runtime.Object, error) {
	if text == nil {
		return nil, nil
	}
	object, _, err := builtIn.Decode(*text, nil, nil)
	if runtime.IsNotRegisteredError(err) {
		object, _, err = unstructured.UnstructuredJSONScheme.Decode(*text, nil, nil)
	}
	return object, err
}

// evaluate names the hooks that catch the request, in the order of their registration.
func (r request) evaluate() ([]string, error) {
	object, objectErr := decode(r.Object)
	old, oldErr := decode(r.OldObject)
	if err := errors.Join(objectErr, oldErr); err != nil {
		return nil, err
	}
	var kind schema.GroupVersionKind
	var name string
	var objectLabels []labels.Set
	for _, each := range []runtime.Object{old, object} {
		if metadata, present := each.(metav1.Object); present {
			kind, name = each.GetObjectKind().GroupVersionKind(), metadata.GetName()
			objectLabels = append(objectLabels, metadata.GetLabels())
		}
	}
	attributes := admission.NewAttributesRecord(
		object, old, kind, r.Namespace.Name, name, kind.GroupVersion().WithResource(r.Resource),
		r.Subresource, r.Operation, nil, false, &r.User,
	)
	versioned, err := admission.NewVersionedAttributes(attributes, kind, nil)
	if err != nil {
		return nil, err
	}

	caught := []string{}
	for _, hook := range hooks {
		inScope := covers(hook.scope.ResourceRules, attributes) &&
			!covers(hook.scope.ExcludeResourceRules, attributes) &&
			selects(hook.scope.NamespaceSelector, r.Namespace.Labels) &&
			selects(hook.scope.ObjectSelector, objectLabels...)
		if !inScope {
			continue
		}
		catches, err := hook.catches(versioned, r.Namespace)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", hook.name, err)
		}
		if catches {
			caught = append(caught, hook.name)
		}
	}
	return caught, nil
}

func covers(listed []registrationv1.NamedRuleWithOperations, attributes admission.Attributes) bool {
	return slices.ContainsFunc(listed, func(rule registrationv1.NamedRuleWithOperations) bool {
		matcher := rules.Matcher{Rule: rule.RuleWithOperations, Attr: attributes}
		named := len(rule.ResourceNames) == 0 || slices.Contains(rule.ResourceNames, attributes.GetName())
		return named && matcher.Matches()
	})
}

func selects(selector *metav1.LabelSelector, anyOf ...labels.Set) bool {
	if selector == nil {
		return true
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	utilruntime.Must(err)
	return slices.ContainsFunc(anyOf, func(set labels.Set) bool { return parsed.Matches(set) })
}
